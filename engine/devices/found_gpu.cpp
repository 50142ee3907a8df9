#include "engine/devices/found_gpu.h"

#include "engine/devices/cuda/cuda_device.h"
#include "engine/devices/hip/hip_device.h"
#include "engine/devices/opencl/opencl_device.h"
#include "ops/error.h"

namespace smalti::engine {
namespace {

std::vector<FoundGpu> listNvidiaGpus() {
  std::vector<FoundGpu> found;
  for (std::string& description : listCudaDevices()) found.push_back({std::move(description)});
  return found;
}

/// The most preferred first.
constexpr std::pair<std::string_view, std::vector<FoundGpu> (*)()> drivers[] = {
    {"cuda", listNvidiaGpus}, {"hip", listHipDevices}, {"opencl", listOpenClDevices}};

}  // namespace

std::string firstUsableDevice() {
  for (const auto& [kind, list] : drivers) {
    const std::vector<FoundGpu> found = list();
    for (size_t ordinal = 0; ordinal < found.size(); ++ordinal) {
      if (found[ordinal].obstacle.empty() && !found[ordinal].isCpu)
        return fmt::format("{}:{}", kind, ordinal);
    }
  }
  return "cpu";
}

std::vector<std::pair<std::string, FoundGpu>> listGpus() {
  std::vector<std::pair<std::string, FoundGpu>> all;
  for (const auto& [kind, list] : drivers) {
    int ordinal = 0;
    for (FoundGpu& gpu : list())
      all.emplace_back(fmt::format("{}:{}", kind, ordinal++), std::move(gpu));
  }
  return all;
}

}  // namespace smalti::engine
