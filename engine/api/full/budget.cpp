#include <cmath>

#include "codegen/target/cpu_features.h"
#include "engine/api/full/choose_mix.h"
#include "engine/compiler/saved/save_engine.h"
#include "engine/compiler/service/make_loader.h"
#include "engine/devices/cpu/cpu_device.h"
#include "importers/files/draft_file.h"

namespace smalti {

using namespace detail;

namespace {

/// Two float32 runs that add in different orders differ by about this much.
constexpr double float32Error = 1e-6;

/// All that can be refused before the search, which takes long.
void checkRequest(const std::filesystem::path& model, const std::filesystem::path& output,
                  const Options& options, const ErrorBudget& budget) {
  if (!std::isfinite(budget.maxError) || budget.maxError <= 0) {
    ops::invalidInput(
        "--max-error (ErrorBudget::maxError) is {}, and must be finite and above zero",
        budget.maxError);
  }
  if (options.samples.empty())
    ops::invalidInput("--max-error needs --samples (Options::samples), to measure the error on");
  if (!options.state.empty())
    ops::unsupported("the error is measured without Options::state: give states in the samples");
  if (options.tune) {
    ops::invalidInput(
        "--max-error cannot be combined with --tune (Options::tune); build again from the engine "
        "to tune it");
  }
  if (engine::saved::isEngine(model))
    ops::unsupported("--max-error needs the ONNX model, since an engine's may be rounded already");
  if (budget.maxError < float32Error) {
    ops::unsupported("an error within {:g} cannot be met: float32's own rounding is about {:g}",
                     budget.maxError, float32Error);
  }
  const importers::DraftFile writable(output);
}

/// The device that runs the code of `name`, a target.
std::shared_ptr<const engine::Device> deviceFor(const std::string& name, const Options& options) {
  if (name == "native") return deviceOf(options);
  const codegen::Target target = engine::targetNamed(name);
  auto device = target.isGpu() ? deviceOf(options) : engine::openCpu(options.threads);
  const codegen::Target& actual = device->target();
  if (target.isGpu() && target.processor == actual.processor) return device;
  if (!target.isGpu() && codegen::hasInstructionsOf(actual, target))
    return engine::openCpu(target, actual.processors);
  ops::unsupported(
      "--max-error measures the error of the target's own code, and {} here is {}, not {}: "
      "build on a machine that has it",
      device->name(), actual.processor, name);
}

}  // namespace

BudgetReport buildEngine(const std::filesystem::path& model, const std::filesystem::path& engine,
                         const Options& options, const BuildOptions& build,
                         const ErrorBudget& budget) try {
  const ops::ThreadLimit limit(options.threads);
  engine::checkEngineName(engine);
  checkRequest(model, engine, options, budget);
  if (options.precision != Precision::Default)
    ops::invalidInput(
        "--max-error chooses the precision, so leave out --precision (Options::precision)");
  if (!build.pins.empty())
    ops::unsupported("--max-error takes no --pin: build an engine, and then pin its inputs");
  if (build.targets.size() != 1)
    ops::invalidInput("--max-error takes one --target, since each has its own errors and speeds");
  BudgetReport report;
  writeEngine(engine, options, build, [&] {
    Trials trials(sourceOf(model, options, deviceFor(build.targets[0], options)), options, budget);
    Choice choice = chooseFastestMix(trials, budget.maxError);
    report = std::move(choice.report);
    return trials.sourceFor(choice.mix);
  });
  return report;
} catch (...) {
  rethrowPublicly(model);
}

BudgetReport quantizeModel(const std::filesystem::path& model, const std::filesystem::path& output,
                           QuantizedType type, const Options& options,
                           const ErrorBudget& budget) try {
  const ops::ThreadLimit limit(options.threads);
  checkQuantizedName(model, output);
  checkRequest(model, output, options, budget);
  engine::checkSettings(settingsOf(options), deviceOf(options)->target());
  const Options exact = exactly(options);
  Trials trials(sourceOf(model, exact, deviceOf(exact)), options, budget);
  const Choice choice = chooseQuantizedMix(trials, type, budget.maxError);
  writeQuantized(*choice.mix.quantiser, output, trials.options());
  return choice.report;
} catch (...) {
  rethrowPublicly(model);
}

}  // namespace smalti
