#include "engine/devices/common/found_gpu.h"

#include <algorithm>

#include "engine/devices/cuda/cuda_device.h"
#include "engine/devices/hip/hip_device.h"
#include "engine/devices/opencl/opencl_device.h"
#include "ops/support/error.h"
#include "ops/support/fork.h"

namespace smalti::internal::engine {
namespace {

struct Kind {
  std::string_view name;
  std::vector<FoundGpu> (*list)();
  std::shared_ptr<const Device> (*open)(int ordinal, bool tensorFloat32);

  std::string nameOf(int ordinal) const { return fmt::format("{}:{}", name, ordinal); }
};

constexpr Kind nvidia{"cuda", listCudaDevices,
                      [](int ordinal, bool rounds) { return openCuda(ordinal, {}, rounds); }};
constexpr Kind amd{"hip", listHipDevices, openHip};
constexpr Kind openCl{"opencl", listOpenClDevices,
                      [](int ordinal, bool) { return openOpenCl(ordinal); }};

std::vector<FoundGpu> gpusOf(const Kind& kind) {
  std::vector<FoundGpu> found;
  const std::string failure = obstacleTo([&] { found = kind.list(); });
  return failure.empty() ? found : std::vector<FoundGpu>{{"not identified", failure}};
}

}  // namespace

std::string obstacleTo(const std::function<void()>& attempt) try {
  attempt();
  return {};
} catch (const ops::Error& error) {
  return error.what();
}

std::vector<std::pair<std::string, FoundGpu>> listGpus(bool mayStartCuda) {
  const ops::ForkDelay delay;
  std::vector<std::pair<std::string, FoundGpu>> all;
  const auto add = [&](const Kind& kind, const std::vector<FoundGpu>& found) {
    int ordinal = 0;
    for (const FoundGpu& gpu : found) all.emplace_back(kind.nameOf(ordinal++), gpu);
  };
  const auto unstarted = mayStartCuda ? std::nullopt : listCudaDevicesWithoutStarting();
  add(nvidia, unstarted ? *unstarted : gpusOf(nvidia));
  add(amd, gpusOf(amd));
  if (!unstarted || std::ranges::count(*unstarted, "", &FoundGpu::obstacle) == 0)
    add(openCl, gpusOf(openCl));
  return all;
}

FirstGpu openFirstGpu(bool tensorFloat32) {
  FirstGpu first;
  for (const Kind& kind : {nvidia, amd, openCl}) {
    const std::vector<FoundGpu> found = gpusOf(kind);
    for (int ordinal = 0; ordinal < std::ssize(found); ++ordinal) {
      if (found[ordinal].isCpu) continue;
      // In spite of an obstacle, since a GPU that cannot compile still runs saved code.
      const std::string failure =
          obstacleTo([&] { first.device = kind.open(ordinal, tensorFloat32); });
      if (first.device) return first;
      const std::string& obstacle = found[ordinal].obstacle;
      first.passedOver.push_back(fmt::format("{} cannot be used: {}", kind.nameOf(ordinal),
                                             obstacle.empty() ? failure : obstacle));
    }
  }
  return first;
}

}  // namespace smalti::internal::engine
