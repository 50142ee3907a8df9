#pragma once

#include "codegen/backends/gpu/vendor.h"

namespace smalti::internal::codegen {

std::unique_ptr<Vendor> createNvidiaVendor(ir::Function& f, const BlockPlan& plan);

/// Each thread's registers, in a block whose producers hand theirs to the consumer.
struct RegisterBudget {
  int atLaunch;
  int producer;
  int config;
};

RegisterBudget registerBudgetOf(const BlockPlan& plan);

}  // namespace smalti::internal::codegen
