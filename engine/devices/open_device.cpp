#include "engine/devices/open_device.h"

#include <algorithm>
#include <charconv>

#include "engine/devices/cpu/cpu_device.h"
#include "ops/support/error.h"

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

std::shared_ptr<const Device> openDevice(std::string_view name, int cpuThreads,
                                         bool tensorFloat32) {
  const ops::ForkDelay delay;
  const size_t at = name.find('@');
  const std::string_view target = at == name.npos ? "" : name.substr(at + 1);
  name = name.substr(0, at);
  const bool portable = target == "spirv";
  if (name == "auto" && target.empty()) {
    const FirstGpu first = openFirstGpu(tensorFloat32);
    return first.device ? first.device : openCpu(cpuThreads);
  }
  if (name == "auto") name = portable ? "opencl" : "cuda";
  if (!target.empty() && !name.starts_with(portable ? "opencl" : "cuda")) {
    ops::invalidInput(
        "only a cuda device can run another target's code, or an opencl one spirv, and not \"{}\"",
        name);
  }
  if (name == "cpu") return openCpu(cpuThreads);

  const std::string_view kind = name.substr(0, name.find(':'));
  int ordinal = 0;
  bool wellFormed = true;
  if (kind != name) {
    const char* end = name.data() + name.size();
    const auto [last, error] = std::from_chars(name.data() + kind.size() + 1, end, ordinal);
    wellFormed = error == std::errc() && last == end && ordinal >= 0;
  }
  if (wellFormed && kind == "cuda") return openCuda(ordinal, target, tensorFloat32);
  if (wellFormed && kind == "hip") return openHip(ordinal, tensorFloat32);
  if (wellFormed && kind == "opencl")
    return openOpenCl(ordinal,
                      portable ? std::optional(codegen::namedTarget(target)) : std::nullopt);
  ops::invalidInput("unknown device \"{}\": give auto, cpu, cuda[:N], hip[:N] or opencl[:N]", name);
}

}  // namespace smalti::internal::engine
