#pragma once

#include "codegen/backends/gpu/vendor.h"

namespace smalti::codegen {

std::unique_ptr<Vendor> createNvidiaVendor(ir::Function& f, const BlockPlan& plan);

/// Each thread's registers, in a block whose producers hand theirs to the crew.
struct RegisterBudget {
  int atLaunch;
  int producer;
  int crew;
};

RegisterBudget registerBudgetOf(const BlockPlan& plan);

}  // namespace smalti::codegen
