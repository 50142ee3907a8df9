#pragma once

#include "codegen/backends/gpu/vendor.h"

namespace smalti::internal::codegen {

std::unique_ptr<Vendor> createNvidiaVendor(const Program& program, const Target& target,
                                           const BlockPlan& plan);

}  // namespace smalti::internal::codegen
