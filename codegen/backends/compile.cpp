#include "codegen/backends/compile.h"

#include "codegen/backends/cpu/lower.h"
#include "codegen/backends/gpu/lower.h"

namespace smalti::internal::codegen {

std::string compile(const Program& program, const Target& target, CodeForm form) {
  return target.isGpu() ? compileForGpu(program, target, form)
                        : compileForCpu(program, target, form);
}

Geometry geometryOf(const Program& program, const Target& target) {
  return target.isGpu() ? gpuGeometry(program, target) : cpuGeometry(program);
}

}  // namespace smalti::internal::codegen
