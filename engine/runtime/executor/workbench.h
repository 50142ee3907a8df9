#pragma once

#include "engine/runtime/executor/make_launch.h"

namespace smalti::internal::engine {

/// A run whose inputs are in place and whose steps have not started, for the tools that take it a
/// step at a time. No kernel reads what it writes, so a step may be repeated.
struct Workbench {
  const Device& device;
  const Plan& plan;  ///< With the run's own sizes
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
