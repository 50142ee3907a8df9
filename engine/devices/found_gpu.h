#pragma once

#include <string>
#include <utility>
#include <vector>

namespace smalti::engine {

/// A device that a driver offers.
struct FoundGpu {
  std::string description;
  /// Why it cannot be opened; empty if it can.
  std::string obstacle;
  /// Whether it is only the CPU again, for which our own code is faster.
  bool isCpu = false;
};

/// By their names for openDevice: NVIDIA's, then AMD's, then OpenCL's.
std::vector<std::pair<std::string, FoundGpu>> listGpus();

/// The name of the first of those that is a usable GPU, or "cpu". Starts no driver after its own.
std::string firstUsableDevice();

}  // namespace smalti::engine
