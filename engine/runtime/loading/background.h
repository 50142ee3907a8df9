#pragma once

// One thread for the whole process, of low priority, which compiles while runs go on. It lives only
// while it has work. A forked child starts with none.

#include <functional>

namespace smalti::internal::engine {

/// A job may not throw.
void postInBackground(const void* owner, std::function<void()> job);

/// Does the owner's jobs that wait, and returns when all of them have ended and been destroyed.
void awaitBackground(const void* owner);

/// The same, but drops those that have not started.
void cancelBackground(const void* owner);

}  // namespace smalti::internal::engine
