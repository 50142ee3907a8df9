#pragma once

#include "engine/devices/common/device.h"
#include "engine/runtime/executor/tensor_view.h"

namespace smalti::internal::engine {

class SharedPools;

/// Whether a buffer may start there.
bool suitsKernels(const std::byte* address);

/// Memory that only grows.
class Reserve {
 public:
  /// Before it replaces the memory, it waits for `user`.
  std::byte* atLeast(int64_t bytes, const Device& device, MemoryKind kind, Queue& user);
  std::byte* data() const { return memory_.get(); }

 private:
  Memory memory_;
  int64_t bytes_ = -1;
};

/// Carries one run's tensors to the kernels and back. Kernels use a tensor in place if they can.
/// Otherwise it goes through a buffer on the device and, from pageable memory, a pinned one:
///
///   host    pin piece 0 | pin 1    | pin 2    |                       | unpin 0  | unpin 1
///   device              | upload 0 | upload 1 | upload 2 | kernels | 0 | 1
///
/// Small inputs in pageable memory travel together, as one parcel. A lane that overlaps has a queue
/// of its own for the host's tensors, so that they move while another lane's kernels run.
class Lane {
 public:
  Lane(const Device& device, Queue& compute, bool overlaps);

  /// Starts moving the inputs, and sets where kernels find each.
  void bringIn(TensorViews inputs, std::span<std::byte*> places);
  /// Sets where kernels are to write each output: not in place, if it lies over an input.
  void placeOutputs(TensorViews inputs, TensorViews outputs, std::span<std::byte*> places);
  /// Once the kernels are enqueued, starts moving the outputs.
  void sendOut(TensorViews outputs, std::span<std::byte* const> places);
  /// Returns when the outputs are in the caller's tensors.
  void complete();
  /// Frees its buffers, once it is complete.
  void release();

  /// Whether any of these is host memory that the lane has yet to write.
  bool owes(TensorViews tensors) const;

 private:
  struct Staging {
    Reserve device;
    Reserve pinned;
    int64_t parcelBytes = 0;  ///< Its room there: a power of two, so that places seldom move
  };
  /// A piece of a host output that is on its way.
  struct Arrival {
    std::byte* to;
    const std::byte* from;  ///< Null if it arrives directly
    int64_t bytes;
  };

  bool isResident(const TensorView& tensor) const;
  bool goesInParcel(const TensorView& input) const;
  void sendParcel(TensorViews inputs, std::span<std::byte*> places);
  std::byte* placeFor(Staging& staging, const TensorView& tensor, bool mustStage);
  void upload(const Staging& staging, const TensorView& input);
  void download(const Staging& staging, const TensorView& output);

  const Device& device_;
  Queue& compute_;
  std::unique_ptr<Queue> ownQueue_;
  Queue& transfers_;
  bool reachesPinned_;
  bool reachesPageable_;
  std::vector<Staging> inputs_;
  std::vector<Staging> outputs_;
  Staging parcel_;
  std::vector<Arrival> arrivals_;         ///< Each is followed by the mark with its position
  std::shared_ptr<SharedPools> copiers_;  ///< Null until a tensor is large enough to want them
};

}  // namespace smalti::internal::engine
