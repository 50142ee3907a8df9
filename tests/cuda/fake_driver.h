#pragma once

// A stand-in for NVIDIA's driver that runs nothing. It holds callers to the rules in cuda.h, and
// keeps what they asked for.

#include <cuda.h>

#include <set>
#include <string>
#include <vector>

namespace smalti::tests {

struct CapturedKernel {
  std::set<int> follows;
  bool programmatic = false;
  unsigned cluster = 1;
  std::vector<uint64_t> words;  ///< The first word of each parameter that the PTX declares
};

struct EncodedMap {
  std::vector<int64_t> extents, strides, box, steps, lowerCorner, upperCorner;
  CUtensorMapSwizzle swizzle;
};

struct FakeDriver {
  int liveHandles = 0;
  int captures = 0;
  int replays = 0;
  int linked = 0;
  std::vector<CapturedKernel> graph;  ///< The last one captured, with any later parameters
  EncodedMap lastMap;
  bool kernelsFail = false;
  bool contextIsDead = false;
  bool memoryIsFull = false;
  bool integrated = false;
  bool readsPageable = false;
};

FakeDriver& fakeDriver();

}  // namespace smalti::tests
