#pragma once

// A model as its file would be with the caller's weights and sizes in it.

#include "importers/onnx/onnx_import.h"

namespace smalti::internal::importers {

/// See smalti/overrides.h.
struct Overrides {
  std::map<std::string, ops::Tensor> initializers;
  std::map<std::string, std::string_view> externalFiles;
  std::filesystem::path externalFolder;
  std::map<std::string, int64_t> sizesByDenotation;
  /// Values for inputs, which become initializers.
  std::map<std::string, ops::Tensor> inputs;
};

struct OverriddenModel {
  OnnxModel model;
  /// The names among Overrides::initializers that the model does not have.
  std::set<std::string> absent;
};

/// Of an .onnx or an .onnxtxt file.
OverriddenModel overridden(const std::filesystem::path& path, const Overrides& overrides);
/// Of the contents of an .onnx file.
OverriddenModel overridden(const FileBytes& onnx, const Overrides& overrides);
OverriddenModel overridden(const OnnxModel& model, const Overrides& overrides);

}  // namespace smalti::internal::importers
