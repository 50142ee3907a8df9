#pragma once

// Loading an ONNX model with weights that are not in its file.

#include <set>

#include "smalti/model.h"

namespace smalti {

/// Loading copies what it needs of the caller's memory.
struct Overrides {
  /// Host tensors, each of the type and shape of the initializer that it replaces. That one's
  /// external data need not exist.
  std::map<std::string, Tensor> initializers;
  /// Those of the above that are also meant for other models. If this one lacks them, that is a
  /// warning and not an error.
  std::set<std::string> shared;
  /// The contents of external data files, by the names that the model has for them.
  std::map<std::string, std::span<const std::byte>> externalFiles;
  /// Where the other external data is, if not beside the model.
  std::filesystem::path externalFolder;
  /// Pins the inputs' dimensions that have these denotations, such as "DATA_BATCH".
  std::map<std::string, int64_t> sizesByDenotation;
};

/// As Model::load, but not for a saved engine, whose weights are packed.
SMALTI_API Model loadWithOverrides(const std::filesystem::path& path, const Overrides& overrides,
                                   const Options& options = {});
/// As Model::fromBytes.
SMALTI_API Model loadWithOverrides(std::span<const std::byte> onnx, const Overrides& overrides,
                                   const Options& options = {});

}  // namespace smalti
