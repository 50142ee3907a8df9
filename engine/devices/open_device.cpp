#include "engine/devices/open_device.h"

#include <charconv>

#include "engine/devices/cpu_device.h"
#include "engine/devices/cuda/cuda_device.h"
#include "ops/error.h"

namespace smalti::engine {

std::shared_ptr<const Device> openDevice(std::string_view name, int cpuThreads,
                                         bool tensorFloat32) {
  std::string_view target;
  if (const size_t at = name.find('@'); at != name.npos) {
    target = name.substr(at + 1);
    name = name.starts_with("auto@") ? "cuda" : name.substr(0, at);
    if (!name.starts_with("cuda")) {
      ops::invalidInput("only a cuda device can run another target's code, and not \"{}\"", name);
    }
  }
  if (name == "auto") name = listCudaDevices().empty() ? "cpu" : "cuda";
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
  if (wellFormed && (kind == "hip" || kind == "opencl")) {
    ops::unsupported("device \"{}\": this version runs on cpu and cuda only", name);
  }
  ops::invalidInput("unknown device \"{}\": give auto, cpu, cuda or cuda:N", name);
}

}  // namespace smalti::engine
