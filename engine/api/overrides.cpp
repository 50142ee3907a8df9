#include "importers/onnx/model/overrides.h"

#include "engine/api/bridge.h"

#include "smalti/overrides.h"

namespace smalti {

using namespace detail;

namespace {

/// `file` is a path or a FileBytes.
Model load(const auto& file, const Overrides& given, const Options& options) {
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
  if (!absent.empty() && options.onWarning) {
    options.onWarning(fmt::format("the model lacks {} of the given initializers, such as \"{}\"",
                                  absent.size(), *absent.begin()));
  }
  return Access::compile(
      {std::move(model), limitsOf(options), settingsOf(options), deviceOf(options)}, options);
}

}  // namespace

Model loadWithOverrides(const std::filesystem::path& path, const Overrides& overrides,
                        const Options& options) try {
  if (engine::hasEnding(path.native(), ".smalti"))
    ops::unsupported(
        "a saved engine's weights and sizes cannot be overridden; load the ONNX model");
  return load(path, overrides, options);
} catch (...) {
  rethrowPublicly(path);
}

Model loadWithOverrides(std::span<const std::byte> onnx, const Overrides& overrides,
                        const Options& options) try {
  const importers::FileBytes file{{engine::Memory(), const_cast<std::byte*>(onnx.data())},
                                  onnx.size()};
  return load(file, overrides, options);
} catch (...) {
  rethrowPublicly();
}

}  // namespace smalti
