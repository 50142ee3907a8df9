// Linked with the command line and the API in place of engine/devices/open_device.cpp and
// codegen/templates/gpu/common/ranking.cpp, this makes `smalti_emulated`. Its --device is the name
// of a GPU target to emulate, or `cuda`. It takes split products wherever they are allowed, however
// small the kernel.

#include "codegen/templates/gpu/common/ranking.h"
#include "engine/devices/common/gpus.h"
#include "engine/devices/open_device.h"
#include "tests/codegen/emulator/emulated_device.h"

namespace smalti::internal::codegen {

Candidates fastestOfBoth(const Target&, Candidates plain, Candidates split) {
  return split.empty() ? std::move(plain) : std::move(split);
}

}  // namespace smalti::internal::codegen

namespace smalti::internal::engine {

std::vector<std::pair<std::string, FoundGpu>> listGpus(bool) { return {}; }

FirstGpu openFirstGpu(bool) { return {}; }

std::shared_ptr<const Device> openDevice(std::string_view name, int, bool tensorFloat32) {
  if (name == "cuda") return openCuda(0, {}, tensorFloat32);
  codegen::Target target = codegen::namedTarget(name);
  target.tensorFloat32 = tensorFloat32;
  return emulator::openEmulatedGpu(target);
}

}  // namespace smalti::internal::engine
