#pragma once

// Where the elements of tensors, weights, arenas and scratch come from: the host's allocator if it
// has set one, and else the C library's.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace smalti::internal::inline ops {

/// As smalti::Allocator.
struct Allocator {
  std::function<void*(size_t bytes, size_t alignment)> allocate;
  std::function<void(void* memory, size_t bytes, size_t alignment)> deallocate;
};

/// For later allocations. Earlier ones go back where they came from.
void setAllocator(Allocator allocator);

/// With no defined contents. Never null, even for no bytes.
std::shared_ptr<std::byte> allocateBytes(int64_t bytes, int64_t alignment);
std::shared_ptr<std::byte> allocateZeros(int64_t bytes, int64_t alignment);

/// Has the C library give the system what has been freed, which it might otherwise keep.
void returnFreedMemory();

}  // namespace smalti::internal::inline ops
