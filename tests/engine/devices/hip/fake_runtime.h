#pragma once

// A stand-in for AMD's HIP runtime that runs no kernel. It holds callers to the rules in
// hip_runtime_api.h, and keeps what they asked for. A copy is carried out only when something waits
// for it. It has three devices: a gfx942, a gfx1100 and a gfx803.

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <vector>

namespace smalti::internal::tests {

struct LaunchedKernel {
  std::string name;
  void* stream;
  std::vector<uint64_t> words;  ///< As many as the code object's descriptor says
  std::set<int> follows;        ///< The kernels that are sure to have ended before it starts
};

struct FakeRuntime {
  int liveHandles = 0;
  int threatsToCaptures = 0;  ///< Calls that would have ruined another thread's stream capture
  std::vector<LaunchedKernel> kernels;
  std::set<int> finished;  ///< The kernels that the host has waited for
  bool kernelsFail = false;
  bool integrated = false;
  bool readsPageable = false;
  /// What a kernel does, when something waits for it.
  std::function<void(const LaunchedKernel&)> body;
};

FakeRuntime& fakeRuntime();
int fakeMajorVersion();

}  // namespace smalti::internal::tests

extern "C" {
int hipGetDevice(int* device);
int hipSetDevice(int device);
}
