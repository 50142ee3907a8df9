// Asynchronous writes to shared memory: TMA loads, after "Tensors" in the PTX manual and the rules
// for cuTensorMapEncode* in cuda.h, and st.async.

#include <algorithm>
#include <cstring>

#include "tests/codegen/emulator/machine.h"

namespace smalti::internal::emulator {
namespace {

using Coordinates = std::vector<int64_t>;

/// The bits that an im2col corner or offset has, by the tensor's rank.
int windowBits(size_t rank) { return rank == 3 ? 16 : rank == 4 ? 8 : 5; }

Coordinates integersOf(const Call& call, const Operand& list) {
  Coordinates values;
  for (const Operand& part : list.parts) values.push_back(call.integer(part));
  return values;
}

/// To the nearest, with ties to even. Infinities and NaNs stay as they are.
void roundToTensorFloats(std::span<std::byte> bytes) {
  for (size_t at = 0; at < bytes.size(); at += sizeof(float)) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[at], sizeof bits);
    if ((bits >> 23 & 0xff) != 0xff) bits = (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffU;
    std::memcpy(&bytes[at], &bits, sizeof bits);
  }
}

/// Appends the run of the innermost dimension that starts at `position`, with zeros outside the
/// tensor.
void appendRow(const Thread& thread, const TensorMapDescriptor& map, const Coordinates& position,
               std::vector<std::byte>& rows) {
  const size_t start = rows.size();
  rows.resize(start + map.box[0] * map.elementBytes);
  auto address = reinterpret_cast<uint64_t>(map.base);
  for (size_t dimension = 1; dimension < position.size(); ++dimension) {
    if (position[dimension] < 0 || position[dimension] >= map.extents[dimension]) return;
    address += position[dimension] * map.strideBytes[dimension];
  }
  const int64_t first = std::max<int64_t>(position[0], 0);
  const int64_t bytes =
      (std::min(position[0] + map.box[0], map.extents[0]) - first) * map.elementBytes;
  if (bytes <= 0) return;
  std::memcpy(&rows[start + (first - position[0]) * map.elementBytes],
              globalBytes(thread, address + first * map.elementBytes, bytes, 1, GlobalAccess::Read),
              bytes);
  if (map.rounds) roundToTensorFloats(std::span(rows).subspan(start));
}

std::vector<std::byte> readBox(const Thread& thread, const TensorMapDescriptor& map,
                               const Coordinates& origin) {
  std::vector<std::byte> rows;
  for (Coordinates position = origin;;) {
    appendRow(thread, map, position, rows);
    size_t dimension = 1;
    for (; dimension < origin.size(); ++dimension) {
      if (++position[dimension] < origin[dimension] + map.box[dimension]) break;
      position[dimension] = origin[dimension];
    }
    if (dimension == origin.size()) return rows;
  }
}

/// The filter's base walks through the bounding box, line by line and then image by image; each
/// pixel is read at `offsets` from it.
std::vector<std::byte> readPatches(const Thread& thread, const TensorMapDescriptor& map,
                                   Coordinates base, const Coordinates& offsets) {
  const size_t windows = map.lowerCorner.size();
  const auto endOf = [&](size_t window) {
    return map.extents[window + 1] + map.upperCorner[window];
  };
  if (offsets.size() != windows) internalError("needs {} im2col offsets", windows);
  for (size_t window = 0; window < windows; ++window) {
    if (base[window + 1] < map.lowerCorner[window] || base[window + 1] >= endOf(window)) {
      internalError("coordinate {} is {}, outside the bounding box [{}, {})", window + 1,
                    base[window + 1], map.lowerCorner[window], endOf(window));
    }
    if (offsets[window] >> windowBits(base.size()) != 0) {
      internalError("the im2col offset {} is out of range", offsets[window]);
    }
  }
  std::vector<std::byte> rows;
  Coordinates position;
  for (int pixel = 0; pixel < map.box[1]; ++pixel) {
    position = base;
    for (size_t window = 0; window < windows; ++window) position[window + 1] += offsets[window];
    appendRow(thread, map, position, rows);
    size_t window = 0;
    for (; window < windows; ++window) {
      base[window + 1] += map.windowStrides[window];
      if (base[window + 1] < endOf(window)) break;
      base[window + 1] = map.lowerCorner[window];
    }
    if (window == windows) ++base.back();
  }
  return rows;
}

std::vector<std::byte> swizzle(const std::vector<std::byte>& rows, uint32_t address, int span) {
  std::vector<std::byte> image(rows.size());
  for (uint32_t at = 0; at < rows.size(); at += SharedMemory::chunkBytes) {
    std::memcpy(&image.at(swizzled(address + at, span) - address), &rows[at],
                SharedMemory::chunkBytes);
  }
  return image;
}

void issue(Thread& thread, const SharedAddress& destination, std::vector<std::byte> data,
           uint32_t barrierAddress) {
  Mbarrier& barrier = destination.block.mbarrierAt(barrierAddress);
  barrier.afterGridWait |= thread.afterGridWait;
  destination.block.shared.beginCopy(destination.local, std::ssize(data));
  thread.cluster().copies.push_back({&thread, thread.position, &destination.block,
                                     destination.local, std::move(data), &barrier, barrier.phase});
}

uint32_t barrierBeside(const Call& call, const SharedAddress& destination) {
  const SharedAddress barrier = clusterAddress(call.thread, call.integer(call[2][0]), 8);
  if (&barrier.block != &destination.block) {
    internalError("the mbarrier and the destination are in different blocks");
  }
  return barrier.local;
}

const TensorMapDescriptor& tensorMapAt(const Thread& thread, uint64_t address) {
  for (const TensorMapDescriptor& map : thread.cluster().launch.tensorMaps) {
    if (reinterpret_cast<uintptr_t>(&map) == address) return map;
  }
  internalError("{:#x} is not the address of a tensor map parameter", address);
}

void copyTensor(const Call& call) {
  Thread& thread = call.thread;
  const Instruction& instruction = call.instruction();
  if (!instruction.has(".shared::cluster.global")) internalError("only loads are modelled");
  const TensorMapDescriptor& map = tensorMapAt(thread, call.word(call[1][0]));
  const Coordinates origin = integersOf(call, call[1][1]);
  if (origin.size() != map.extents.size() ||
      !instruction.has(fmt::format(".{}d.", origin.size())) ||
      instruction.has(".im2col") != map.isIm2col()) {
    internalError("the tensor map is {} and has rank {}", map.isIm2col() ? "im2col" : "tiled",
                  map.extents.size());
  }
  if (origin[0] * map.elementBytes % 16 != 0) {
    internalError("the innermost coordinate, {}, does not fall on 16 bytes", origin[0]);
  }
  const SharedAddress destination = clusterAddress(thread, call.integer(call[0][0]), 128);
  const uint32_t barrier = barrierBeside(call, destination);
  std::vector<std::byte> data =
      swizzle(map.isIm2col() ? readPatches(thread, map, origin, integersOf(call, call[3]))
                             : readBox(thread, map, origin),
              destination.local, map.swizzleBytes);
  if (!instruction.has(".multicast::cluster")) {
    return issue(thread, destination, std::move(data), barrier);
  }
  const uint32_t ranks = call.integer(call[map.isIm2col() ? 4 : 3]) & 0xffff;
  for (uint32_t rank = 0; ranks >> rank != 0; ++rank) {
    if ((ranks >> rank & 1) == 0) continue;
    issue(thread, clusterAddress(thread, rank << rankShift | destination.local, 1), data, barrier);
  }
}

void storeAsynchronously(const Call& call) {
  const size_t width = call.instruction().opcode.ends_with("64") ? 8 : 4;
  std::vector<std::byte> data;
  for (const Operand& element :
       call[1].isList() ? std::span(call[1].parts) : std::span(&call[1], 1)) {
    const uint64_t word = call.word(element);
    data.resize(data.size() + width);
    std::memcpy(&data[data.size() - width], &word, width);
  }
  const SharedAddress destination =
      clusterAddress(call.thread, call.integer(call[0][0]), std::ssize(data));
  issue(call.thread, destination, std::move(data), barrierBeside(call, destination));
}

constexpr Model models[] = {
    {"cp.async.bulk.tensor", copyTensor},
    {"st.async", storeAsynchronously},
};

void requireOfMap(std::string_view what, int64_t value, int64_t low, int64_t high,
                  int64_t multiple = 1) {
  if (value >= low && value <= high && value % multiple == 0) return;
  internalError("a tensor map's {} is {}; it must be {}in [{}, {}]", what, value,
                multiple > 1 ? fmt::format("a multiple of {} ", multiple) : "", low, high);
}

}  // namespace

std::span<const Model> copyModels() { return models; }

void verify(const TensorMapDescriptor& map) {
  const size_t rank = map.extents.size();
  requireOfMap("rank", rank, map.isIm2col() ? 3 : 1, 5);
  SMALTI_CHECK(map.strideBytes.size() == rank && map.box.size() == (map.isIm2col() ? 2 : rank));
  requireOfMap("address", reinterpret_cast<intptr_t>(map.base), 16, INT64_MAX, 16);
  requireOfMap("innermost stride", map.strideBytes[0], map.elementBytes, map.elementBytes);
  for (size_t dimension = 0; dimension < rank; ++dimension) {
    requireOfMap("extent", map.extents[dimension], 1, int64_t{1} << 32);
    if (dimension > 0) {
      requireOfMap("stride", map.strideBytes[dimension], 0, (int64_t{1} << 40) - 16, 16);
    }
  }
  for (size_t dimension = 0; dimension < map.box.size(); ++dimension) {
    requireOfMap("box size", map.box[dimension], 1, map.isIm2col() && dimension == 1 ? 1024 : 256);
  }
  const int rowBytes = map.box[0] * map.elementBytes;
  requireOfMap("box row, in bytes,", rowBytes, 16, INT32_MAX, 16);
  if (map.swizzleBytes != 0) {
    SMALTI_CHECK(map.swizzleBytes == 32 || map.swizzleBytes == 64 || map.swizzleBytes == 128);
    // The driver also takes shorter rows, but the manual does not say how they are laid out.
    requireOfMap("swizzled row, in bytes,", rowBytes, map.swizzleBytes, map.swizzleBytes);
  }
  if (!map.isIm2col()) return;
  SMALTI_CHECK(map.lowerCorner.size() == rank - 2 && map.upperCorner.size() == rank - 2 &&
               map.windowStrides.size() == rank - 2);
  const int64_t limit = int64_t{1} << (windowBits(rank) - 1);
  for (size_t window = 0; window < rank - 2; ++window) {
    requireOfMap("lower corner", map.lowerCorner[window], -limit, limit - 1);
    requireOfMap("upper corner", map.upperCorner[window], -limit, limit - 1);
    requireOfMap("window stride", map.windowStrides[window], 1, 8);
    requireOfMap("bounding box size",
                 map.extents[window + 1] + map.upperCorner[window] - map.lowerCorner[window], 1,
                 INT64_MAX);
  }
}

void land(const Copy& copy) {
  if (copy.block->liveThreads == 0) {
    internalError("block {} exited before this copy to it landed", copy.block->index);
  }
  if (copy.barrier->phase != copy.phase) {
    internalError("phase {} ended without the {} bytes of this copy, at {}", copy.phase,
                  copy.data.size(), copy.barrier->describe());
  }
  copy.block->shared.endCopy(copy.address, copy.data);
  copy.barrier->complete(0, std::ssize(copy.data));
}

}  // namespace smalti::internal::emulator
