#include "engine/devices/opencl/context.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

namespace smalti::internal::engine::opencl {

Context::Context(cl_device_id device) : device_(device) {
  const cl_context_properties properties[] = {
      CL_CONTEXT_PLATFORM, numberOf<cl_context_properties>(device, CL_DEVICE_PLATFORM), 0};
  context_ = create("clCreateContext", loader().clCreateContext, loader().clReleaseContext,
                    &properties[0], 1, &device, nullptr, nullptr);
}

Owned<cl_command_queue> Context::createQueue() const {
  return create("creating a queue", loader().clCreateCommandQueueWithProperties,
                loader().clReleaseCommandQueue, handle(), device_, nullptr);
}

Memory Context::allocate(int64_t bytes) {
  const size_t size = std::max(bytes, memoryAlignment);
  Owned<cl_mem> buffer =
      create(fmt::format("allocating {} bytes", bytes), loader().clCreateBuffer,
             loader().clReleaseMemObject, handle(), CL_MEM_READ_WRITE, size, nullptr);
  // One more byte, so that an empty tensor at the buffer's end is still in it.
  void* range =
      mmap(nullptr, size + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED) ops::internalError("out of addresses for {} bytes", bytes);
  Memory memory(static_cast<std::byte*>(range),
                [self = shared_from_this(), size](std::byte* start) {
                  const std::scoped_lock lock(self->mutex_);
                  self->allocations_.erase(start);
                  munmap(start, size + 1);
                });
  const std::scoped_lock lock(mutex_);
  allocations_[memory.get()] = {size, std::move(buffer)};
  return memory;
}

Owned<cl_mem> Context::borrow(std::byte* host, int64_t bytes, bool writable) const {
  return create(fmt::format("using {} bytes of the host's", bytes), loader().clCreateBuffer,
                loader().clReleaseMemObject, handle(),
                CL_MEM_USE_HOST_PTR | (writable ? CL_MEM_READ_WRITE : CL_MEM_READ_ONLY), bytes,
                host);
}

Place Context::placeOf(const std::byte* address) const {
  const std::scoped_lock lock(mutex_);
  const auto below = allocations_.lower_bound(address);
  if (below == allocations_.end()) return {};
  const size_t offset = address - below->first;
  return offset <= below->second.bytes ? Place{below->second.buffer.get(), offset} : Place{};
}

void Context::copy(cl_command_queue queue, std::byte* to, const std::byte* from,
                   int64_t bytes) const {
  if (bytes == 0 || to == from) return;
  const Place source = placeOf(from), destination = placeOf(to);
  if (source.buffer && destination.buffer) {
    SMALTI_OPENCL(clEnqueueCopyBuffer, queue, source.buffer, destination.buffer, source.offset,
                  destination.offset, bytes, 0, nullptr, nullptr);
  } else if (source.buffer) {
    SMALTI_OPENCL(clEnqueueReadBuffer, queue, source.buffer, CL_FALSE, source.offset, bytes, to, 0,
                  nullptr, nullptr);
  } else if (destination.buffer) {
    SMALTI_OPENCL(clEnqueueWriteBuffer, queue, destination.buffer, CL_FALSE, destination.offset,
                  bytes, from, 0, nullptr, nullptr);
  } else {
    SMALTI_OPENCL(clFinish, queue);
    std::memcpy(to, from, bytes);
  }
}

}  // namespace smalti::internal::engine::opencl
