#include "tests/codegen/emulator/shared_memory.h"

#include <algorithm>

#include "ops/support/error.h"

namespace smalti::internal::emulator {

using ops::internalError;

SharedMemory::SharedMemory(int64_t bytes)
    : bytes_(bytes, poison), chunks_((bytes + chunkBytes - 1) / chunkBytes) {}

std::byte* SharedMemory::access(uint32_t address, int64_t bytes, bool writes, auto update) {
  const int64_t offset = int64_t{address} - firstAddress;
  const int64_t end = offset + bytes;
  const char* verb = writes ? "writes" : "reads";
  if (offset < 0 || end > std::ssize(bytes_)) {
    internalError("{} {} bytes at offset {} of shared memory, which has {}", verb, bytes, offset,
                  bytes_.size());
  }
  for (int64_t at = offset / chunkBytes * chunkBytes; at < end; at += chunkBytes) {
    Chunk& chunk = chunks_[at / chunkBytes];
    const int halves = (offset < at + 8 ? 1 : 0) | (end > at + 8 ? 2 : 0);
    const char* conflict = chunk.copies                    ? "where a copy has not landed yet"
                           : writes && chunk.matrixReaders ? "which a wgmma may still be reading"
                           : chunk.barriers & halves       ? "which holds an mbarrier"
                                                           : nullptr;
    if (conflict) internalError("{} shared offset {}, {}", verb, std::max(at, offset), conflict);
    update(chunk);
  }
  return bytes_.data() + offset;
}

std::byte* SharedMemory::read(uint32_t address, int64_t bytes) {
  return access(address, bytes, false, [](Chunk&) {});
}

std::byte* SharedMemory::write(uint32_t address, int64_t bytes, Write write) {
  return access(address, bytes, true, [&](Chunk& chunk) { chunk.write = write; });
}

void SharedMemory::beginCopy(uint32_t address, int64_t bytes) {
  // Copies of less than a chunk may share one, so they do not claim it.
  const auto claim = [&](Chunk& chunk) { chunk.copies = bytes >= chunkBytes; };
  std::fill_n(access(address, bytes, true, claim), bytes, poison);
}

void SharedMemory::endCopy(uint32_t address, const std::vector<std::byte>& data) {
  for (size_t at = 0; at < data.size(); at += chunkBytes) chunkAt(address + at).copies = 0;
  std::copy(data.begin(), data.end(), write(address, std::ssize(data), {}));
}

SharedMemory::Write SharedMemory::beginMatrixRead(uint32_t address) {
  access(address, chunkBytes, false, [](Chunk& chunk) { ++chunk.matrixReaders; });
  return chunkAt(address).write;
}

void SharedMemory::reserveBarrier(uint32_t address) {
  access(address, 8, true, [&](Chunk& chunk) { chunk.barriers |= address % chunkBytes ? 2 : 1; });
}

}  // namespace smalti::internal::emulator
