#pragma once

#include "codegen/backends/gpu/vendor.h"

namespace smalti::internal::codegen {

/// Its loadable code is a linked code object of version 5, which ROCm 6 and 7 take. The kernel has
/// no hidden arguments, and all its shared memory is dynamic.
std::unique_ptr<Vendor> createAmdVendor(const Program& program, const Target& target,
                                        const BlockPlan& plan);

}  // namespace smalti::internal::codegen
