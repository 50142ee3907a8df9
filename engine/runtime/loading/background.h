#pragma once

// One thread for the whole process, of low priority, which compiles while runs go on. It lives only
// while it has work. A forked child starts with none.

#include <functional>

namespace smalti::internal::engine {

/// Jobs run in order, and may not throw.
void postInBackground(const void* owner, std::function<void()> job);

/// Waits until all the owner's jobs have ended, and have been destroyed.
void awaitBackground(const void* owner);

/// The same, but drops those that have not started.
void cancelBackground(const void* owner);

}  // namespace smalti::internal::engine
