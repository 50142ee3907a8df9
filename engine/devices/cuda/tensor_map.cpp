#include "engine/devices/cuda/launching.h"

#include <algorithm>
#include <array>

#include "engine/support/text.h"

namespace smalti::internal::engine::cuda {
namespace {

constexpr size_t largestRank = 5;

/// CUDA counts dimensions from the innermost. That goes for im2col's corners too, as CUTLASS
/// passes them, although the comment in cuda.h lists them as D, H, W.
template <class To, class From>
std::array<To, largestRank> innermostFirst(const std::vector<From>& values) {
  SMALTI_CHECK(values.size() <= largestRank);
  std::array<To, largestRank> reversed{};
  std::reverse_copy(values.begin(), values.end(), reversed.begin());
  return reversed;
}

/// Unless they round, copies only move bits, and fill with zeros.
CUtensorMapDataType dataTypeOf(const BoundTensorMap& map) {
  if (map.rounds) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  switch (ops::bytesOf(map.type)) {
    case 1: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  }
}

CUtensorMapSwizzle swizzleOf(int bytes) {
  switch (bytes) {
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    default: return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

/// Drivers up to CUDA 13.1 set a bit that must be clear for a tensor under 128 KiB. CUTLASS and
/// Triton clear it in the same way.
void correctSmallTensor(CUtensorMap& descriptor, const BoundTensorMap& map) {
  int64_t span = 1;
  for (size_t i = 0; i < map.extents.size(); ++i) span += (map.extents[i] - 1) * map.strides[i];
  if (driver().version <= 13010 && span * ops::bytesOf(map.type) < (128 << 10)) {
    descriptor.opaque[1] &= ~(uint64_t{1} << 21);
  }
}

}  // namespace

void encodeTensorMap(CUtensorMap& descriptor, const BoundTensorMap& map, uint64_t address) {
  const cuuint32_t rank = map.extents.size();
  const auto extents = innermostFirst<cuuint64_t>(map.extents);
  auto strides = innermostFirst<cuuint64_t>(map.strides);
  SMALTI_CHECK(strides[0] == 1 || extents[0] == 1);
  for (size_t i = 1; i < rank; ++i) {
    strides[i] *= ops::bytesOf(map.type);
    // A stride that is never taken must still be a multiple of 16 bytes.
    if (extents[i] == 1) strides[i] = std::max<cuuint64_t>((strides[i] + 15) / 16 * 16, 16);
  }
  const cuuint64_t* outerStrides = strides.data() + 1;
  void* start = reinterpret_cast<void*>(address);
  std::array<cuuint32_t, largestRank> steps{1, 1, 1, 1, 1};

  CUresult result = CUDA_SUCCESS;
  if (map.isIm2col()) {
    SMALTI_CHECK(map.windowStrides.size() + 2 == rank && map.box.size() == 2);
    std::reverse_copy(map.windowStrides.begin(), map.windowStrides.end(), steps.begin() + 1);
    const cuuint32_t pixels = map.box[0];
    const cuuint32_t channels = map.box[1];
    result = driver().cuTensorMapEncodeIm2col(
        &descriptor, dataTypeOf(map), rank, start, extents.data(), outerStrides,
        innermostFirst<int>(map.lowerCorner).data(), innermostFirst<int>(map.upperCorner).data(),
        channels, pixels, steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzleOf(map.swizzleBytes),
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  } else {
    SMALTI_CHECK(map.box.size() == rank);
    result = driver().cuTensorMapEncodeTiled(
        &descriptor, dataTypeOf(map), rank, start, extents.data(), outerStrides,
        innermostFirst<cuuint32_t>(map.box).data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzleOf(map.swizzleBytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }
  if (result != CUDA_SUCCESS) {
    ops::internalError(
        "{} for a tensor map of {} at {:#x}: extents {}, strides {}, box {}, swizzle {}, corners "
        "{} and {}",
        toString(result), ops::nameOf(map.type), address, listOf(map.extents), listOf(map.strides),
        listOf(std::vector<int64_t>(map.box.begin(), map.box.end())), map.swizzleBytes,
        listOf(map.lowerCorner), listOf(map.upperCorner));
  }
  correctSmallTensor(descriptor, map);
}

}  // namespace smalti::internal::engine::cuda
