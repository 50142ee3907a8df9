// Writing saved engines.

#include <fmt/format.h>

#include "engine/api/full/compiling.h"
#include "engine/compiler/saved/save_engine.h"
#include "importers/onnx/model/overrides.h"
#include "ops/support/fork.h"

namespace smalti {

using namespace detail;

namespace {

/// Throws for an option that the engine would not keep. `hasGpu` is about its targets.
void checkSavable(const Options& options, bool hasGpu) {
  const Options usual;
  const std::pair<const char*, bool> unsaved[] = {
      {"streams", options.streams != usual.streams},
      {"stepByStep", options.stepByStep},
      {"mostRunBytes", options.mostRunBytes != usual.mostRunBytes},
      {"compileInBackground", options.compileInBackground}};
  for (const auto& [name, given] : unsaved) {
    if (given) ops::unsupported("an engine does not keep Options::{}; give it when loading", name);
  }
  const bool narrows =
      options.precision != usual.precision && options.precision != Precision::Float32;
  if (narrows && !hasGpu) {
    settingsOf(options).warn(
        "no target is a GPU, so the saved code is float32; for bf16 on a CPU, give it when "
        "loading");
  }
}

/// A few elements in full, and more by their shape.
std::string spell(const Tensor& value) {
  constexpr int64_t mostSpelt = 8;
  if (value.elements() > mostSpelt)
    return std::string(nameOf(value.type())) + engine::listOf(value.shape());
  std::vector<double> elements;
  for (int64_t i = 0; i < value.elements(); ++i) elements.push_back(value.at(i));
  return fmt::format("{:.7g}", fmt::join(elements, ","));
}

void pinInputs(engine::Source& source, const std::map<std::string, Tensor>& pins) {
  if (pins.empty()) return;
  importers::Overrides overrides;
  for (const auto& [name, value] : pins) {
    overrides.inputs[name] = hostTensorOf(value);
    source.pins[name] = spell(value);
    source.limits.shapes.erase(name);
  }
  source.model = importers::overridden(source.model, overrides).model;
}

}  // namespace

void detail::writeEngine(const std::filesystem::path& engine, const Options& options,
                         const BuildOptions& build,
                         const std::function<engine::Source()>& makeSource) {
  std::vector<std::string> targets = build.targets;
  std::shared_ptr<const engine::Device> native;
  bool hasGpu = false;
  for (std::string& name : targets) {
    if (name == "native") native = deviceOf(options);
    const bool isGpu = (name == "native" ? native->target() : engine::targetNamed(name)).isGpu();
    hasGpu |= isGpu;
    if (!isGpu && name != "native" && options.threads != 0 && name.find(':') == name.npos)
      name += fmt::format(":{}", options.threads);
  }
  checkSavable(options, hasGpu);

  engine::Source source = makeSource();
  source.device = std::move(native);
  source.hasSamples = !options.samples.empty();
  for (const auto& [name, text] : build.notes) source.notes[name] = text;
  if (build.generator) source.generator = textsOf(*build.generator);
  const auto prepare = source.generator.empty() ? compileForEngine : compileGeneratorForEngine;
  const ops::ForkDelay delay;
  engine::saveEngine(source, targets, build.packWeights, engine,
                     [&](engine::Source own) { prepare(std::move(own), options); });
}

void buildEngine(const std::filesystem::path& model, const std::filesystem::path& engine,
                 const Options& options, const BuildOptions& build) try {
  const ops::ForkDelay delay;
  const ops::ThreadLimit limit(options.threads);
  writeEngine(engine, options, build, [&] {
    engine::Source source = sourceOf(model, options);
    pinInputs(source, build.pins);
    widen(source, options);
    return source;
  });
} catch (...) {
  rethrowPublicly(model);
}

}  // namespace smalti
