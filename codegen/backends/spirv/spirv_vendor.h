#pragma once

// SPIR-V for OpenCL. A block is a work-group, and a warp only a count of work-items. With
// Target::shuffles, those of a sub-group exchange registers, through Intel's extension.
//
// A kernel's parameters are its Signature's, with a buffer in place of each address; then a 64-bit
// offset in bytes for each of those buffers; then the block's local memory.

#include <memory>

#include "codegen/tile/program.h"

namespace smalti::internal::codegen {

namespace ir {
class Function;
}
struct BlockPlan;
class Vendor;

/// The one size that every Intel GPU has. Only a kernel that exchanges registers insists on it.
constexpr int subgroupThreads = 16;

/// Whether a device without Float64 cannot run the program.
bool usesFloat64(const Program& program);

std::unique_ptr<Vendor> createSpirvVendor(ir::Function& f, const BlockPlan& plan);

}  // namespace smalti::internal::codegen
