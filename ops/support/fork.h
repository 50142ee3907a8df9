#pragma once

// Surviving `fork`. A child has only the thread that forked, so whatever another thread had locked
// or half made would stay that way. A fork therefore waits until no thread is in such a place.

#include <mutex>

namespace smalti::internal::inline ops {

/// The process in which it was made. Threads and drivers belong to one; a child's copies are dead.
class Process {
 public:
  Process();
  bool isCurrent() const;

 private:
  int generation_;
};

/// While one lives, a fork by another thread waits. It waits for at most a minute, since it may
/// itself hold something that this thread needs, such as Python's lock. They nest cheaply.
class ForkDelay {
 public:
  ForkDelay();
  ~ForkDelay();
  ForkDelay(const ForkDelay&) = delete;
};

/// A mutex that is a ForkDelay while it is held.
class ForkSafeMutex {
 public:
  /// In the child of a fork that gave up waiting, this throws where it might wait for ever.
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
};

}  // namespace smalti::internal::inline ops
