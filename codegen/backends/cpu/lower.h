#pragma once

#include "codegen/llvm/module.h"
#include "codegen/tile/geometry.h"

namespace smalti::internal::codegen {

/// One function of type HostCode::Entry.
std::string compileForCpu(const Program& program, const Target& target, CodeForm form);

Geometry cpuGeometry(const Program& program);

}  // namespace smalti::internal::codegen
