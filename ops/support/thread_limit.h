#pragma once

#include <algorithm>
#include <climits>

namespace smalti::internal::inline ops {

/// While one lives, its thread shares work among at most so many threads, itself included. This is
/// how Options::threads reaches everything that loads, compiles or copies. One within another can
/// only lower the limit.
class ThreadLimit {
 public:
  static constexpr int none = INT_MAX;

  /// Zero sets no limit.
  explicit ThreadLimit(int threads) {
    if (threads > 0) limit_ = std::min(limit_, threads);
  }
  ~ThreadLimit() { limit_ = outer_; }
  ThreadLimit(const ThreadLimit&) = delete;

  /// The calling thread's. Work that moves to another thread takes it along.
  static int current() { return most; }

 private:
  static constinit inline thread_local int most = none;

  int& limit_ = most;  ///< To find a thread's variable takes a call, in a shared library
  const int outer_ = limit_;
};

}  // namespace smalti::internal::inline ops
