// Loading, with the compiler at hand.

#include "codegen/llvm/llvm_target.h"
#include "engine/api/full/compiling.h"
#include "engine/compiler/service/make_loader.h"
#include "importers/onnx/model/overrides.h"

#include "smalti/overrides.h"

namespace smalti {

using namespace detail;

namespace {

/// `file` is a path or a FileBytes.
Model loadOverridden(const auto& file, const Overrides& given, const Options& options) {
  const ops::ThreadLimit limit(options.threads);
  importers::Overrides overrides{.externalFolder = given.externalFolder,
                                 .sizesByDenotation = given.sizesByDenotation};
  for (const auto& [name, tensor] : given.initializers)
    overrides.initializers[name] = hostTensorOf(tensor);
  for (const auto& [name, bytes] : given.externalFiles)
    overrides.externalFiles[name] = {reinterpret_cast<const char*>(bytes.data()), bytes.size()};

  auto [model, absent] = importers::overridden(file, overrides);
  for (const std::string& name : absent) {
    if (!given.shared.contains(name))
      ops::invalidInput("the model has no initializer \"{}\"", name);
  }
  if (!absent.empty()) {
    settingsOf(options).warn(
        fmt::format("the model lacks {} of the given initializers, such as \"{}\"", absent.size(),
                    *absent.begin()));
  }
  return compile({std::move(model), checkedSetupOf(options)}, options);
}

/// `file` is a path or a saved::Reader.
engine::Source open(const auto& file, engine::Setup setup, const Options& options) {
  engine::Source source =
      engine::openSource(file, std::move(setup), options.precision == Precision::Default);
  honourSavedPrecision(source, options);
  return source;
}

}  // namespace

engine::Source detail::sourceOf(const std::filesystem::path& path, const Options& options,
                                std::shared_ptr<const engine::Device> device) {
  return open(path, setupOf(options, std::move(device)), options);
}

Model detail::compile(engine::Source source, const Options& options, bool mayCompileAhead) {
  source.tensorFloat32 |= options.precision == Precision::TensorFloat32;
  widen(source, options);
  const std::string reason =
      options.device == "auto" ? engine::settleDevice(source, options.threads) : "it was asked for";
  engine::warnOfMissingCode(source);
  const Model model = Access::make(source, engine::metadataOf(source), reason, [&] {
    return engine::loadModel(std::exchange(source.model, {}), source.limits, source.device,
                             source.settings, source.state, mayCompileAhead);
  });
  engine::finishReading(source);
  return model;
}

Model detail::loadEngine(const std::shared_ptr<const engine::saved::Reader>& file,
                         const Options& options) {
  return compile(open(file, checkedSetupOf(options), options), options);
}

Model detail::loadOnnx(const std::variant<std::filesystem::path, importers::FileBytes>& onnx,
                       const Options& options) {
  engine::Setup setup = checkedSetupOf(options);
  if (const auto* path = std::get_if<std::filesystem::path>(&onnx))
    return compile(open(*path, std::move(setup), options), options);
  const importers::ModelFiles files{{"", std::get<importers::FileBytes>(onnx)}};
  return compile({importers::OnnxModel::fromFiles(files, ""), std::move(setup)}, options);
}

Model loadWithOverrides(const std::filesystem::path& path, const Overrides& overrides,
                        const Options& options) try {
  if (engine::saved::isEngine(path))
    ops::unsupported(
        "a saved engine's weights and sizes cannot be overridden; load the ONNX model");
  return loadOverridden(path, overrides, options);
} catch (...) {
  rethrowPublicly(path);
}

Model loadWithOverrides(std::span<const std::byte> onnx, const Overrides& overrides,
                        const Options& options) try {
  return loadOverridden(asFile(onnx), overrides, options);
} catch (...) {
  rethrowPublicly();
}

Value detail::readProto(const std::filesystem::path& path, bool sequence, bool optional) {
  importers::StringTable table;
  const importers::StoredValue stored = importers::readValueProto(path, sequence, optional, table);
  Sequence tensors;
  for (const auto& [tensor, isText] : stored.tensors)
    tensors.push_back(isText ? textOf(tensor.shape(), importers::stringsOf(tensor, table))
                             : Access::wrap(tensor));
  return stored.isSequence ? Value(tensors) : tensors.empty() ? Value() : Value(tensors[0]);
}

std::vector<DeviceInfo> listDevices(bool mayStartCuda) try {
  const codegen::Target cpu = codegen::hostTarget(ops::availableCores());
  const std::string description =
      fmt::format("{}, {} cores, {}-bit vectors", codegen::ir::processorOf(cpu), cpu.processors,
                  cpu.vectorBytes * 8);
  std::vector<DeviceInfo> devices{{"cpu", description, true}};
  for (const auto& [name, gpu] : engine::listGpus(mayStartCuda)) {
    devices.push_back({name, gpu.description, gpu.isCpu,
                       gpu.target ? engine::obstacleToCompiling(*gpu.target) : gpu.obstacle});
  }
  return devices;
} catch (...) {
  rethrowPublicly();
}

bool isPlannedByRuns(const Model& model) {
  const engine::ModelRecord& record = Access::stateOf(model).compiled->record();
  return !record.script.empty() || !record.inputsByValue.empty();
}

std::string deviceReason(const Model& model) { return Access::stateOf(model).deviceReason; }

}  // namespace smalti
