#pragma once

// What an application provides for the whole process: memory, threads and a log. Any thread may set
// them at any time, and an empty value restores the default. Smalti calls them from any thread, and
// from several at once. They may not call Smalti.

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

#include "smalti/export.h"

namespace smalti {

struct Allocator {
  /// `bytes` is positive, and `alignment` a power of two of at most 256. To return null or to throw
  /// fails the call that needed the memory.
  std::function<void*(size_t bytes, size_t alignment)> allocate;
  /// Gets the numbers that `allocate` got.
  std::function<void(void* memory, size_t bytes, size_t alignment)> deallocate;
};

/// For the tensors, weights, arenas and scratch that are in host memory, and the bytes read from
/// files. Memory goes back to the allocator that gave it, which Smalti keeps a copy of until then.
SMALTI_API void setAllocator(Allocator allocator);

/// Has another thread call `work` once, and does not wait for that. `work` may last as long as a
/// model does, and Smalti itself waits for it to return, so the thread may be detached. To throw
/// fails the call that needed the thread.
using ThreadStarter = std::function<void(std::string_view name, std::function<void()> work)>;

/// For every thread that Smalti needs from then on. It changes neither their priority nor their
/// affinity.
SMALTI_API void setThreadStarter(ThreadStarter starter);

enum class LogLevel {
  Debug,    ///< Details, such as each thread that starts
  Info,     ///< Each model's device and why, and what is loaded or compiled
  Warning,  ///< What Options::onWarning gets. Errors are thrown, and not logged.
};

/// Whatever it throws is ignored.
using Logger = std::function<void(LogLevel level, const std::string& message)>;

/// It gets the messages from the level `least` up. With no logger, Smalti is silent.
SMALTI_API void setLogger(Logger logger, LogLevel least = LogLevel::Info);

}  // namespace smalti
