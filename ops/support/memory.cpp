#include "ops/support/memory.h"

#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "ops/support/error.h"
#include "ops/support/hook.h"

namespace smalti::internal::inline ops {
namespace {

using Bytes = std::shared_ptr<std::byte>;

constexpr int64_t hugePage = 2 << 20;

constinit Hook<Allocator> hostsAllocator;

[[noreturn]] void outOfMemory(int64_t bytes) {
  internalError("out of memory: cannot allocate {} bytes", bytes);
}

int64_t distanceToMultiple(const void* address, int64_t alignment) {
  return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(address) % alignment);
}

/// Faulting in a large block 4 KB at a time takes as long as computing it, and weights and arenas
/// are streamed through whole, so they want few TLB entries. It is only a hint.
void preferHugePages(std::byte* block, int64_t bytes) {
  const int64_t skipped = distanceToMultiple(block, hugePage);
  if (bytes - skipped < hugePage) return;
  madvise(block + skipped, (bytes - skipped) / hugePage * hugePage, MADV_HUGEPAGE);
}

Bytes fromHost(const std::shared_ptr<const Allocator>& allocator, int64_t bytes,
               int64_t alignment) {
  const size_t size = std::max<int64_t>(bytes, 1);
  void* block = nullptr;
  try {
    block = allocator->allocate(size, alignment);
  } catch (const std::exception& error) {
    internalError("the host's allocator refused {} bytes: {}", size, error.what());
  } catch (...) {
    outOfMemory(bytes);
  }
  if (block == nullptr) outOfMemory(bytes);
  Bytes owned(static_cast<std::byte*>(block), [allocator, size, alignment](std::byte* memory) {
    try {
      allocator->deallocate(memory, size, alignment);
    } catch (...) {  // NOLINT(bugprone-empty-catch): a destructor has nobody to tell
    }
  });
  if (distanceToMultiple(block, alignment) != 0)
    invalidInput("the host's allocator gave {}, which is not aligned to {}", block, alignment);
  return owned;
}

}  // namespace

void setAllocator(Allocator allocator) {
  if (!allocator.allocate != !allocator.deallocate)
    invalidInput("an allocator needs both allocate and deallocate");
  hostsAllocator.set(allocator.allocate ? std::make_unique<Allocator>(std::move(allocator))
                                        : nullptr);
}

Bytes allocateBytes(int64_t bytes, int64_t alignment) {
  if (const auto allocator = hostsAllocator.get()) return fromHost(allocator, bytes, alignment);
  void* block = nullptr;
  if (posix_memalign(&block, bytes >= hugePage ? hugePage : alignment,
                     std::max<int64_t>(bytes, 1)) != 0)
    outOfMemory(bytes);
  preferHugePages(static_cast<std::byte*>(block), bytes);
  return {static_cast<std::byte*>(block), std::free};
}

Bytes allocateZeros(int64_t bytes, int64_t alignment) {
  if (const auto allocator = hostsAllocator.get()) {
    Bytes memory = fromHost(allocator, bytes, alignment);
    std::memset(memory.get(), 0, bytes);
    return memory;
  }
  // calloc gets large blocks from the system already zeroed, so they are not written twice.
  auto* block = static_cast<std::byte*>(std::calloc(bytes + alignment, 1));
  if (block == nullptr) outOfMemory(bytes);
  preferHugePages(block, bytes);
  return {block + distanceToMultiple(block, alignment), [block](std::byte*) { std::free(block); }};
}

void returnFreedMemory() {
#ifdef __GLIBC__
  if (!hostsAllocator.get()) malloc_trim(0);
#endif
}

}  // namespace smalti::internal::inline ops
