#include "engine/api/bridge.h"

namespace smalti {

using namespace detail;

std::vector<DeviceInfo> listDevices(bool mayStartCuda) try {
  const codegen::Target cpu = codegen::hostTarget(ops::availableCores());
  const std::string description = fmt::format("{}, {} cores, {}-bit vectors", cpu.processor,
                                              cpu.processors, cpu.vectorBytes * 8);
  std::vector<DeviceInfo> devices{{"cpu", description, true}};
  for (const auto& [name, gpu] : engine::listGpus(mayStartCuda)) {
    devices.push_back({name, gpu.description, gpu.isCpu,
                       gpu.target ? engine::obstacleToCompiling(*gpu.target) : gpu.obstacle});
  }
  return devices;
} catch (...) {
  rethrowPublicly();
}

void waitForDevice(const Model& model) try {
  Access::stateOf(model).device().finish();
} catch (...) {
  rethrowPublicly();
}

void waitForStream(const Model& model, void* stream) try {
  Access::stateOf(model).device().await(stream);
} catch (...) {
  rethrowPublicly();
}

}  // namespace smalti
