// Loading, with nothing but what a saved engine holds.

#include <algorithm>

#include "codegen/target/cpu_features.h"
#include "engine/api/runtime/missing_code.h"
#include "engine/runtime/loading/encoding.h"
#include "importers/files/input_file.h"

namespace smalti::detail {
namespace {

using File = std::shared_ptr<const engine::saved::Reader>;

void refuseCompilersOptions(const Options& options) {
  const std::pair<const char*, bool> unusable[] = {
      {"tune", options.tune},
      {"wideNodes", !options.wideNodes.empty()},
      {"samples", !options.samples.empty()},
      {"compileInBackground", options.compileInBackground}};
  for (const auto& [name, given] : unusable) {
    if (given) ops::unsupported("libsmalti-runtime cannot compile, so takes no Options::{}", name);
  }
}

engine::HostStep refuseLibraryStep(const importers::Instruction&) {
  ops::unsupported(
      "libsmalti-runtime has no image codecs and no regular expressions; libsmalti has");
}

engine::Setup setupOn(const std::string& device, const File& file, Options options) {
  options.device = device;
  engine::Setup setup = checkedSetupOf(options);
  engine::adoptEngine(setup, file, options.precision == Precision::Default);
  honourSavedPrecision(setup, options);
  return setup;
}

/// With the reason for its device. "auto" takes the first GPU if the engine has code for it.
std::pair<engine::Setup, std::string> chooseDevice(const File& file, const Options& options) {
  if (options.device != "auto") return {setupOn(options.device, file, options), "it was asked for"};
  const auto& targets = file->manifest().targets;
  const auto gpus = std::ranges::count_if(targets, [](const engine::saved::Target& it) {
    return engine::decode<codegen::Target>(it.machine).isGpu();
  });
  if (gpus == 0) return {setupOn("cpu", file, options), "the engine has no code for a GPU"};
  engine::Setup first = setupOn("auto", file, options);
  if (!first.device->target().isGpu()) return {std::move(first), "no GPU can be used"};
  if (first.settings.archive || gpus == std::ssize(targets))
    return {std::move(first), "the saved engine has code for it"};
  return {setupOn("cpu", file, options), "the engine has no code for " + first.device->name()};
}

}  // namespace

Model loadEngine(const File& file, const Options& options) {
  refuseCompilersOptions(options);
  const engine::saved::Manifest& manifest = file->manifest();
  const MissingCode missing(file);
  if (!manifest.generator.empty())
    ops::unsupported(
        "the engine is for a Generator, which libsmalti has and libsmalti-runtime lacks");
  if (!engine::isOfThisBuild(manifest))
    missing.refuse("the engine was saved by another build of Smalti");

  const auto [setup, reason] = chooseDevice(file, options);
  if (!setup.settings.archive) {
    const codegen::Target& target = setup.device->target();
    if (!target.isGpu() && setup.settings.precision != ops::ElementType::Float32)
      ops::unsupported("a CPU's saved code is in float32, and libsmalti-runtime cannot compile");
    const bool differs = target.isGpu() && precisionOf(setup) != manifest.precision;
    missing.refuse(whyNoCodeFits(setup), differs ? " --precision PRECISION" : "",
                   portableNameOf(target));
  }
  const auto loader = std::make_shared<engine::Loader>(setup.device, setup.settings, nullptr);
  const std::string key =
      loader->modelKeyOf(manifest.modelDigest, engine::encode(setup.limits, setup.state));
  const std::optional<importers::FileBytes> stored = loader->findRecord(key);
  if (!stored) {
    missing.refuse("the engine was built with other shapes or states than the options have",
                   " --shape NAME=SIZES --state INPUT=OUTPUT");
  }
  const auto record = engine::decode<engine::ModelRecord>(stored->text());
  const engine::LoadedModel::Origin origin{
      .key = key,
      .compiler = [none = missing.asCompiler(record)] { return none; },
      .libraryStep = refuseLibraryStep,
      .wideningAdvice =
          "; for other sizes, rebuild the engine: " + missing.command(" --shape NAME=SIZES")};
  return Access::make(setup, engine::decode<importers::Metadata>(manifest.metadata), reason, [&] {
    return std::make_shared<engine::LoadedModel>(record, origin, loader);
  });
}

Model loadOnnx(const std::variant<std::filesystem::path, importers::FileBytes>& onnx,
               const Options&) {
  if (const auto* path = std::get_if<std::filesystem::path>(&onnx))
    const importers::InputFile readable(*path);
  ops::unsupported(
      "it is not a saved engine, and libsmalti-runtime loads nothing else; make one of an ONNX "
      "model with: smalti build MODEL -o ENGINE.smalti");
}

Value readProto(const std::filesystem::path&, bool, bool) {
  ops::unsupported("libsmalti-runtime reads .npy files, and not ONNX's .pb");
}

}  // namespace smalti::detail
