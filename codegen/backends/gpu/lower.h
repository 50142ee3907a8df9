#pragma once

#include <string>

#include "codegen/backends/compile.h"

namespace smalti::internal::codegen {

/// compile() and geometryOf(), for the targets that are GPUs.
std::string compileForGpu(const Program& program, const Target& target, CodeForm form);
Geometry gpuGeometry(const Program& program, const Target& target);

}  // namespace smalti::internal::codegen
