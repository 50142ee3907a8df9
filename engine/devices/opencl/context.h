#pragma once

// OpenCL's buffers are handles, where the engine does arithmetic on addresses. So each buffer gets
// a range of this process's addresses that holds nothing. Any other address is the host's.

#include <map>

#include "engine/devices/opencl/loader.h"

namespace smalti::internal::engine::opencl {

/// A position in a buffer, or in none.
struct Place {
  cl_mem buffer = nullptr;
  size_t offset = 0;
};

/// A device and its memory. Safe to use from several threads.
class Context : public std::enable_shared_from_this<Context> {
 public:
  explicit Context(cl_device_id device);

  cl_device_id device() const { return device_; }
  cl_context handle() const { return context_.get(); }
  Owned<cl_command_queue> createQueue() const;

  Memory allocate(int64_t bytes);
  /// A buffer that stands for host memory while it lives. Where the device shares the host's
  /// memory, nothing is copied. What kernels write shows once the buffer has been mapped.
  Owned<cl_mem> borrow(std::byte* host, int64_t bytes, bool writable) const;
  Place placeOf(const std::byte* address) const;

  /// Between any two of host and device memory; not necessarily done when it returns.
  void copy(cl_command_queue queue, std::byte* to, const std::byte* from, int64_t bytes) const;

 private:
  struct Allocation {
    size_t bytes;
    Owned<cl_mem> buffer;
  };

  cl_device_id device_;
  Owned<cl_context> context_;
  mutable ops::ForkSafeMutex mutex_;
  std::map<const std::byte*, Allocation, std::greater<>> allocations_;
};

struct LoadedKernel : Function {
  Owned<cl_program> program;
  std::string name;
  /// For each of the Signature's buffers, and its fault word.
  std::vector<bool> written;
};

/// An in-order command queue. A recording's kernels all go on it, whatever their streams: they
/// share the arena, and OpenCL leaves undefined what two queues do to one buffer at once.
std::unique_ptr<Queue> createQueue(const Context& context);

}  // namespace smalti::internal::engine::opencl
