#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>

#include "importers/mapped_file.h"
#include "ops/fork.h"
#include "ops/small_formats.h"
#include "ops/tensor.h"

namespace onnx {
class SparseTensorProto;
class TensorProto;
}  // namespace onnx

namespace smalti::importers {

/// Reads the tensors of one file. Safe to use from several threads.
class TensorReader {
 public:
  /// External data is among `files`, or lies beside `file`.
  explicit TensorReader(std::optional<std::filesystem::path> file, ModelFiles files = {})
      : file_(std::move(file)), mapped_(std::move(files)) {}

  /// If `owner` keeps `proto` alive, the tensor refers to its elements in place where it can.
  ops::Tensor read(const onnx::TensorProto& proto, const std::shared_ptr<const void>& owner) const;
  /// With its zeros filled in.
  ops::Tensor read(const onnx::SparseTensorProto& proto) const;

  /// The bytes of a tensor whose data is external.
  MappedFile externalData(const onnx::TensorProto& proto) const;

 private:
  MappedFile fileAt(const std::string& location) const;

  std::optional<std::filesystem::path> file_;
  mutable ops::ForkSafeMutex mutex_;
  mutable std::map<std::string, MappedFile> mapped_;
};

/// ONNX's number for a type. See elementTypeOf().
int codeOf(ops::ElementType type, const ops::SmallFormat* format = nullptr);

}  // namespace smalti::importers
