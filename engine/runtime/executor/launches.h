#pragma once

// Makes the launch for a step of a plan, and runs or times one alone.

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

/// A run whose inputs are in place and whose steps have not started, for the tools that take it a
/// step at a time. No kernel reads what it writes, so a step may be repeated.
struct Workbench {
  const Device& device;
  Plan plan;  ///< With the run's own sizes
  Queue& queue;
  const Addresses& addresses;
  std::span<const Launch> launches;  ///< One for each step
  codegen::Fault* spareFault;        ///< Nothing reports what is written here

  /// Runs one launch to its end; an error names it.
  void run(const Launch& launch) const;

  /// The seconds that a launch adds to a chain of dependent ones, with its data warm in the caches.
  double time(const Launch& launch) const;
};

}  // namespace smalti::internal::engine
