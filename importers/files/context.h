#pragma once

#include <string_view>

#include "ops/support/error.h"

namespace smalti::internal::importers {

/// Runs `action`, putting `context` before the message of any Error.
template <class Action>
decltype(auto) inContext(std::string_view context, const Action& action) {
  try {
    return action();
  } catch (const ops::Error& error) {
    if (context.empty()) throw;
    throw ops::Error(error.kind(), fmt::format("{}: {}", context, error.what()));
  }
}

}  // namespace smalti::internal::importers
