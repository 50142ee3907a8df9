#pragma once

// SPIR-V for OpenCL. A block is a work-group, and a warp only a count of work-items. With
// Target::shuffles, those of a sub-group exchange registers, through Intel's extension.
// Only a kernel that does so insists on sub-groups of `subgroupThreads`.
//
// A kernel's parameters are its Signature's, with a buffer in place of each address; then a 64-bit
// offset in bytes for each of those buffers; then the block's local memory.

#include "codegen/backends/gpu/vendor.h"

namespace smalti::internal::codegen {

std::unique_ptr<Vendor> createSpirvVendor(const Program& program, const Target& target,
                                          const BlockPlan& plan);

}  // namespace smalti::internal::codegen
