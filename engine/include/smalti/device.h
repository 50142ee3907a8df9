#pragma once

#include <memory>
#include <string>

#include "smalti/tensor.h"

namespace smalti {

class SMALTI_API Model;

/// A CPU or GPU, for its memory. Copies share it, and any number of threads may use it at once.
class SMALTI_API Device {
 public:
  /// `name` is as for Options::device, where "auto" is the first GPU or else the CPU.
  explicit Device(const std::string& name);
  /// The one that a model runs on.
  explicit Device(const Model& model);

  /// Such as "cpu" or "cuda:0".
  std::string name() const;

  /// A tensor with no defined contents. On the CPU, every location is the host. Any model on this
  /// device may use it.
  Tensor allocate(ElementType type, Shape shape, Location location = Location::Device) const;
  /// Copies between two tensors of one type and shape, wherever they are. It returns when that is
  /// done, and does not wait for enqueued runs.
  void copy(const Tensor& from, const Tensor& to) const;

  /// Returns when an NVIDIA or AMD GPU has done all that this process has given it, on any stream.
  /// On other devices, which share no streams with the caller, it does nothing.
  void synchronize() const;
  /// The same for one CUstream or hipStream_t. On other devices it is an Unsupported error.
  void synchronize(void* stream) const;

 private:
  struct State;

  std::shared_ptr<const State> state_;
};

}  // namespace smalti
