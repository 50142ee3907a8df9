#pragma once

#include <string>

#include "ops/support/error.h"

namespace smalti::internal::engine {

/// A submitted or enqueued run renews the states before anyone knows that its data was bad. This
/// remembers that.
struct Spoilage {
  std::string message;  ///< Empty while the states are sound

  explicit operator bool() const { return !message.empty(); }
  void blame(std::string_view fault) {
    message = fmt::format("the states must be reset, since an earlier run failed: {}", fault);
  }
  void check() const {
    if (*this) ops::invalidInput("{}", message);
  }
};

}  // namespace smalti::internal::engine
