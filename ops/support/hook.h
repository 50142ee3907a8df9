#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "ops/support/fork.h"

namespace smalti::internal::inline ops {

/// Something of the host's that the whole process uses, and that any thread may replace. It has no
/// destructor, so it also serves static objects.
template <class Value>
class Hook {
 public:
  /// Null if there is none. It stays usable after it has been replaced.
  std::shared_ptr<const Value> get() {
    if (held_ == nullptr) return nullptr;
    const std::scoped_lock lock(mutex_);
    return held_ != nullptr ? *held_ : nullptr;
  }

  void set(std::unique_ptr<const Value> value) {
    auto other = value ? std::make_unique<Held>(std::move(value)) : nullptr;
    const std::scoped_lock lock(mutex_);
    Held* replaced = held_.exchange(other.release());
    other.reset(replaced);  // It ends after the lock
  }

 private:
  using Held = std::shared_ptr<const Value>;

  ForkSafeMutex mutex_;
  std::atomic<Held*> held_ = nullptr;
};

}  // namespace smalti::internal::inline ops
