#pragma once

// A stand-in for NVIDIA's driver that runs nothing. It holds callers to the rules in cuda.h, and
// keeps what they asked for. It has no stream capture, so the engine cannot come to use that.

#include <cuda.h>

#include <set>
#include <string>
#include <vector>

namespace smalti::internal::tests {

struct KernelNode {
  std::set<int> follows;
  std::set<int> overlaps;  ///< Those of them whose edge is programmatic
  unsigned blocks = 0;
  unsigned cluster = 1;
  std::vector<uint64_t> words;  ///< The first word of each parameter that the PTX declares
};

struct EncodedMap {
  std::vector<int64_t> extents, strides, box, steps, lowerCorner, upperCorner;
  CUtensorMapSwizzle swizzle;
};

struct FakeCard {
  std::string name;
  std::string uuid;
  int capability;
  bool permitted = true;  ///< Only NVML heeds this
};

struct FakeDriver {
  std::vector<FakeCard> cards{{"H100", "GPU-1", 90}};
  CUresult startResult = CUDA_SUCCESS;
  int liveHandles = 0;
  int threatsToCaptures = 0;  ///< Calls that would have ruined another thread's stream capture
  int graphs = 0;
  int replays = 0;
  int deviceWaits = 0;
  int linked = 0;
  std::string linkersLog;
  std::vector<KernelNode> graph;     ///< The last one made, with any later parameters
  std::vector<KernelNode> launched;  ///< Outside any graph
  EncodedMap lastMap;
  bool kernelsFail = false;
  bool contextIsDead = false;
  bool memoryIsFull = false;
  bool integrated = false;
  bool readsPageable = false;
};

FakeDriver& fakeDriver();
bool fakeDriverHasStarted();

}  // namespace smalti::internal::tests
