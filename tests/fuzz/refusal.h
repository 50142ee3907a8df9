#pragma once

#include <string_view>

#include "ops/support/error.h"

namespace smalti::internal::fuzz {

/// Runs `action`, which may refuse its input or run out of memory. Any other exception is a fault
/// of ours, and escapes.
template <class Action>
void mayRefuse(const Action& action) {
  try {
    action();
  } catch (const ops::Error& error) {
    const bool isTooLarge =
        std::string_view(error.what()).find("out of memory") != std::string_view::npos;
    if (error.kind() == ops::ErrorKind::Internal && !isTooLarge) throw;
  }
}

}  // namespace smalti::internal::fuzz
