#pragma once

// Surviving `exit`, which destroys static objects while other threads go on. It first waits for the
// work that Smalti's own threads have begun, and they begin none that was asked for earlier:
//
//   const ExitWatch watch;                 // When the work is asked for
//   ...
//   const ExitDelay delay;                 // On the other thread
//   if (!watch.isExiting()) work();

namespace smalti::internal::inline ops {

/// Work that a static object's destructor asks for has a later watch, and so is done.
class ExitWatch {
 public:
  ExitWatch();
  bool isExiting() const;

 private:
  int phase_;
};

/// While one lives, an `exit` by another thread waits.
class ExitDelay {
 public:
  ExitDelay();
  ~ExitDelay();
  ExitDelay(const ExitDelay&) = delete;
};

}  // namespace smalti::internal::inline ops
