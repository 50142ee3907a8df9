#include "codegen/backends/compile.h"

#include "codegen/backends/amd/amd_vendor.h"
#include "codegen/backends/cpu/lower.h"
#include "codegen/backends/gpu/lower.h"
#include "codegen/backends/nvidia/nvidia_vendor.h"
#include "codegen/backends/spirv/spirv_vendor.h"

namespace smalti::internal::codegen {

std::string compile(const Program& program, const Target& target, CodeForm form) {
  switch (target.architecture) {
    case Architecture::Nvidia: return compileForGpu(program, target, form, createNvidiaVendor);
    case Architecture::Amd: return compileForGpu(program, target, form, createAmdVendor);
    case Architecture::Spirv: return compileForGpu(program, target, form, createSpirvVendor);
    default: return compileForCpu(program, target, form);
  }
}

Assembled assembleAhead(std::string loadable, const Target& target) {
  const auto result = target.architecture == Architecture::Nvidia
                          ? runNvidiaAssembler(loadable, target)
                          : std::nullopt;
  // It may fail for reasons of its own version, which the driver's does not share.
  if (!result || !result->succeeded) return {std::move(loadable)};
  return {result->output, result->log};
}

Geometry geometryOf(const Program& program, const Target& target) {
  return target.isGpu() ? gpuGeometry(program, target) : cpuGeometry(program);
}

}  // namespace smalti::internal::codegen
