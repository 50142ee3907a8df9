#pragma once

#include <functional>
#include <optional>

#include "ops/support/fork.h"

namespace smalti::internal::inline ops {

/// A value that is made when it is first wanted, by any thread. What it was made from is then let
/// go. If making it throws, the next caller tries again.
template <class Value>
class Lazy {
 public:
  explicit Lazy(std::function<Value()> make) : make_(std::move(make)) {}

  const Value& get() const {
    const std::scoped_lock lock(mutex_);
    if (!value_) value_.emplace(make_());
    make_ = nullptr;
    return *value_;
  }

 private:
  mutable ForkSafeMutex mutex_;
  mutable std::function<Value()> make_;
  mutable std::optional<Value> value_;
};

}  // namespace smalti::internal::inline ops
