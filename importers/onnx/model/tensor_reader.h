#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>

#include "importers/files/input_file.h"
#include "ops/expr/small_formats.h"
#include "ops/support/fork.h"
#include "ops/types/tensor.h"

namespace onnx {
class ModelProto;
class SparseTensorProto;
class TensorProto;
}  // namespace onnx

namespace smalti::internal::importers {

/// Reads the tensors of one file. Safe to use from several threads.
class TensorReader {
 public:
  /// External data is among `files`, or lies beside `file`.
  explicit TensorReader(std::optional<std::filesystem::path> file, ModelFiles files = {})
      : file_(std::move(file)), files_(std::move(files)) {}

  /// If `owner` keeps `proto` alive, the tensor refers to its elements in place where it can.
  ops::Tensor read(const onnx::TensorProto& proto, const std::shared_ptr<const void>& owner) const;
  /// With its zeros filled in.
  ops::Tensor read(const onnx::SparseTensorProto& proto) const;

  /// The bytes of a tensor whose data is external. The first call copies them from the disk, each
  /// tensor's into memory that can be freed apart from the others'.
  FileBytes externalData(const onnx::TensorProto& proto) const;

 private:
  /// An offset and, unless it runs to the end, a length.
  using Range = std::pair<size_t, std::optional<size_t>>;
  struct Copies {
    std::optional<InputFile::Version> version;
    std::map<Range, FileBytes> ranges;
    size_t bytes = 0;
  };

  FileBytes copyFromDisk(const std::string& location, const Range& range) const;

  std::optional<std::filesystem::path> file_;
  mutable ops::ForkSafeMutex mutex_;
  mutable ModelFiles files_;
  mutable std::map<std::string, Copies> copies_;  ///< By location
};

/// The external data of the model in `file`, as InputFile::map gives it.
ModelFiles mapExternalData(onnx::ModelProto& model, const std::filesystem::path& file);

/// ONNX's number for a type. See elementTypeOf().
int codeOf(ops::ElementType type, const ops::SmallFormat* format = nullptr);

}  // namespace smalti::internal::importers
