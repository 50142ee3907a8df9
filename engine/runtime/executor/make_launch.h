#pragma once

#include "engine/runtime/code/graph_code.h"

namespace smalti::internal::engine {

/// Where each of a graph's values lies on the device, by ValueId; null for those that are nowhere.
using Addresses = std::vector<std::byte*>;

/// Evaluates a kernel's geometry and packs its arguments, for one step of a plan.
Launch makeLaunch(const KernelCode& kernel, const Step& step, const SymbolValues& symbols,
                  const Addresses& addresses, codegen::Fault* fault);

/// Brings a launch's addresses up to date, and says whether any changed. Allocates nothing.
bool bindAddresses(Launch& launch, const KernelCode& kernel, const Addresses& addresses,
                   codegen::Fault* fault);

/// Gives a launch other sizes within its bucket, and says whether that may have changed it.
bool bindSizes(Launch& launch, const KernelCode& kernel, const SymbolValues& symbols);

}  // namespace smalti::internal::engine
