#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace smalti::internal::engine {

class Device;

/// A device that a driver offers.
struct FoundGpu {
  std::string description;
  /// Why it cannot run a model from an ONNX file; empty if it can.
  std::string obstacle;
  /// Whether it is only the CPU again, for which our own code is faster.
  bool isCpu = false;
};

/// The message of the ops::Error that `attempt` throws; empty if it throws none.
std::string obstacleTo(const std::function<void()>& attempt);

/// By their names for openDevice: NVIDIA's, then AMD's, then OpenCL's. A driver that is installed
/// and fails counts as one GPU, with that obstacle.
///
/// The children of a process that has started CUDA cannot use it. Without `mayStartCuda`, NVML
/// describes NVIDIA's GPUs until then. If it finds one to use, OpenCL's are left out, since that
/// loader starts every vendor's driver.
std::vector<std::pair<std::string, FoundGpu>> listGpus(bool mayStartCuda);

struct FirstGpu {
  std::shared_ptr<const Device> device;  ///< Null if none can be opened
  std::vector<std::string> passedOver;   ///< For each GPU before it, its name and why
};

/// Tries them in that order, and starts no driver after the one that serves.
FirstGpu openFirstGpu(bool tensorFloat32);

}  // namespace smalti::internal::engine
