#pragma once

// How to list and open the GPUs of each driver: cuda/, hip/ and opencl/.

#include <functional>
#include <optional>
#include <string>

#include "engine/devices/common/device.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {

/// A device that a driver offers.
struct FoundGpu {
  std::string description;
  /// Why it cannot be opened; empty if it can.
  std::string obstacle;
  /// Whether it is only the CPU again, for which our own code is faster.
  bool isCpu = false;
  /// Given if compiling for it takes another program, which may be missing.
  std::optional<codegen::Target> target;
};

/// The message of the ops::Error that `attempt` throws; empty if it throws none.
inline std::string obstacleTo(const std::function<void()>& attempt) try {
  attempt();
  return {};
} catch (const ops::Error& error) {
  return error.what();
}

/// Each NVIDIA GPU, by ordinal; none where there is no driver. Throws if there is one that fails.
std::vector<FoundGpu> listCudaDevices();
/// The same from NVML. Gives nothing if that cannot tell, or if listCudaDevices would do no harm,
/// since CUDA has been started or cannot be.
std::optional<std::vector<FoundGpu>> listCudaDevicesWithoutStarting();

/// Shares the GPU's primary context with the rest of the process. With the name of a `target`, it
/// runs that one's code, which must be for no later a card.
std::shared_ptr<const Device> openCuda(int ordinal, std::string_view target = {},
                                       bool tensorFloat32 = false);

/// Each AMD GPU, by ordinal; none where there is no runtime. Throws if there is one that fails.
std::vector<FoundGpu> listHipDevices();

std::shared_ptr<const Device> openHip(int ordinal, bool tensorFloat32 = false);

/// The devices of every OpenCL driver, by ordinal, with those that are CPUs last.
std::vector<FoundGpu> listOpenClDevices();

/// Given `target`, which must be one for SPIR-V, it runs that one's code instead of its own.
std::shared_ptr<const Device> openOpenCl(int ordinal,
                                         const std::optional<codegen::Target>& target = {});

}  // namespace smalti::internal::engine
