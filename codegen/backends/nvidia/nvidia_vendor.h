#pragma once

#include "codegen/backends/gpu/vendor.h"
#include "codegen/llvm/run_tool.h"

namespace smalti::internal::codegen {

std::unique_ptr<Vendor> createNvidiaVendor(const Program& program, const Target& target,
                                           const BlockPlan& plan);

/// Makes a cubin with `ptxas`; nothing if that is not on the PATH.
std::optional<ToolResult> runNvidiaAssembler(const std::string& ptx, const Target& target);

}  // namespace smalti::internal::codegen
