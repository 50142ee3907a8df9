// Linked with the command line and the API in place of engine/devices/open_device.cpp, this makes
// `smalti_emulated`, whose --device is the name of a GPU target to emulate.

#include "engine/devices/open_device.h"
#include "tests/codegen/emulator/emulated_device.h"

namespace smalti::internal::engine {

std::vector<std::pair<std::string, FoundGpu>> listGpus(bool) { return {}; }

FirstGpu openFirstGpu(bool) { return {}; }

std::shared_ptr<const Device> openDevice(std::string_view name, int, bool tensorFloat32) {
  codegen::Target target = codegen::namedTarget(name);
  target.tensorFloat32 = tensorFloat32;
  return emulator::openEmulatedGpu(target);
}

}  // namespace smalti::internal::engine
