#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace smalti::internal::emulator {

/// Every byte that has no defined value: a NaN in each float type.
constexpr std::byte poison{0xff};

/// Where a hardware swizzle of 0, 32, 64 or 128 bytes puts the byte at an address: the number of
/// its 128-byte line is XORed into the number of its 16-byte chunk.
constexpr uint32_t swizzled(uint32_t address, int swizzleBytes) {
  return swizzleBytes == 0 ? address : address ^ (address >> 3 & (swizzleBytes - 16));
}

/// One block's shared memory. It knows which 16-byte chunks asynchronous operations are using, and
/// refuses the accesses that would race with them. Addresses are local: they carry no block rank.
class SharedMemory {
 public:
  static constexpr int chunkBytes = 16;
  /// The system keeps the first kilobyte.
  static constexpr uint32_t firstAddress = 1024;

  /// The latest ordinary store to a chunk; `time` is zero if a copy has replaced it.
  struct Write {
    uint32_t time = 0;
    int thread = 0;
  };

  explicit SharedMemory(int64_t bytes);

  std::byte* read(uint32_t address, int64_t bytes);
  std::byte* write(uint32_t address, int64_t bytes, Write write);

  /// An asynchronous copy owns its destination from its issue until it lands.
  void beginCopy(uint32_t address, int64_t bytes);
  void endCopy(uint32_t address, const std::vector<std::byte>& data);

  /// A wgmma may read a chunk at any time from its issue until it is waited for.
  Write beginMatrixRead(uint32_t address);
  void endMatrixRead(uint32_t address) { --chunkAt(address).matrixReaders; }

  /// From now on only mbarrier instructions may touch these eight bytes.
  void reserveBarrier(uint32_t address);

 private:
  struct Chunk {
    Write write;
    uint16_t matrixReaders = 0;
    uint8_t copies = 0;
    uint8_t barriers = 0;  ///< A bit for each half
  };

  Chunk& chunkAt(uint32_t address) { return chunks_[(address - firstAddress) / chunkBytes]; }
  /// Checks an access, and calls `update` on each of its chunks.
  std::byte* access(uint32_t address, int64_t bytes, bool writes, auto update);

  std::vector<std::byte> bytes_;
  std::vector<Chunk> chunks_;
};

}  // namespace smalti::internal::emulator
