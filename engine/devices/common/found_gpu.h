#pragma once

#include <functional>
#include <optional>
#include <string>

#include "codegen/target/target.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {

/// A device that a driver offers.
struct FoundGpu {
  std::string description;
  /// Why it cannot be opened; empty if it can.
  std::string obstacle;
  /// Whether it is only the CPU again, for which our own code is faster.
  bool isCpu = false;
  /// Given if compiling for it takes another program, which may be missing.
  std::optional<codegen::Target> target;
};

/// The message of the ops::Error that `attempt` throws; empty if it throws none.
inline std::string obstacleTo(const std::function<void()>& attempt) try {
  attempt();
  return {};
} catch (const ops::Error& error) {
  return error.what();
}

}  // namespace smalti::internal::engine
