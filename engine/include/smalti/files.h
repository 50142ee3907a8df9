#pragma once

// Files that are written a piece at a time, and appear whole or not at all.

#include "smalti/tensor.h"

namespace smalti {

class SMALTI_API TensorStack;

/// It has no name until `publish`. If that is never called, even because the process is killed,
/// nothing is left of it, and any earlier file at its path is as it was.
class SMALTI_API NewFile {
 public:
  explicit NewFile(const std::filesystem::path& path);
  NewFile(NewFile&&) noexcept;
  ~NewFile();

  void append(std::string_view bytes);
  void publish();

 private:
  friend class TensorStack;
  struct State;

  std::unique_ptr<State> state_;
};

/// Such a file in NumPy's .npy format, which holds tensors along a new first dimension.
class SMALTI_API TensorStack {
 public:
  /// `shape` is that of each tensor. As in Tensor::write, BFloat16 is written as Float32.
  TensorStack(const std::filesystem::path& path, ElementType type, Shape shape);

  /// Takes a host tensor of that type, and of as many elements as that shape has.
  void append(const Tensor& tensor);
  void publish();

 private:
  NewFile file_;
  ElementType type_;
  Shape shape_;  ///< With the number of tensors so far
};

}  // namespace smalti
