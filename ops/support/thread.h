#pragma once

// Every thread that Smalti has is a Thread, so that the host can provide them all.

#include <functional>
#include <memory>
#include <string_view>
#include <thread>

#include "ops/support/cores.h"
#include "ops/support/fork.h"

namespace smalti::internal::inline ops {

/// As smalti::ThreadStarter. With an empty one, Smalti starts its own.
using ThreadStarter = std::function<void(std::string_view name, std::function<void()> work)>;
void setThreadStarter(ThreadStarter starter);

struct ThreadRole {
  const char* name;  ///< Of at most 15 characters
  // A thread of the host's stays as the host has set it up.
  Processors processors;  ///< Empty for those of the thread that starts it
  int niceness = 0;       ///< Likewise zero
};

class Thread {
 public:
  /// `work` may not throw. If this throws, it is never called.
  Thread(const ThreadRole& role, std::function<void()> work);
  /// Does not wait for the work.
  ~Thread();
  Thread(const Thread&) = delete;

  /// False in the child of a fork.
  bool isInItsProcess() const { return process_.isCurrent(); }
  /// Waits for the work to return. If the host has yet to start it, it is dropped instead.
  void join();

 private:
  class Handover;

  Process process_;
  // It has one or the other.
  std::unique_ptr<std::thread> own_;
  std::shared_ptr<Handover> handover_;
};

}  // namespace smalti::internal::inline ops
