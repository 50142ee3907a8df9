#include "engine/devices/open_device.h"

#include <charconv>

#include "engine/devices/cpu/cpu_device.h"
#include "engine/devices/cuda/cuda_device.h"
#include "engine/devices/hip/hip_device.h"
#include "engine/devices/opencl/opencl_device.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {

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
