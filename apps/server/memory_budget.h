#pragma once

#include <atomic>
#include <cstdint>

#include "refusal.h"

namespace smalti::server {

/// The bytes that all the requests and responses under way may hold between them.
class MemoryBudget {
 public:
  /// Some of them, which it gives back when it goes.
  class Share {
   public:
    explicit Share(MemoryBudget& budget) : budget_(budget) {}
    Share(const Share&) = delete;
    ~Share() { release(bytes_); }

    /// Throws a Refusal, and holds no more than before, unless there is room.
    void hold(int64_t bytes) {
      if (bytes > budget_.total_ - bytes_) {
        throw Refusal(Status::TooLarge, "the request needs more than the server's {} bytes",
                      budget_.total_);
      }
      if (budget_.held_.fetch_add(bytes) + bytes > budget_.total_) {
        budget_.held_ -= bytes;
        throw Refusal(Status::Busy, "other requests hold the server's {} bytes", budget_.total_);
      }
      bytes_ += bytes;
    }

    void release(int64_t bytes) {
      budget_.held_ -= bytes;
      bytes_ -= bytes;
    }

   private:
    MemoryBudget& budget_;
    int64_t bytes_ = 0;
  };

  explicit MemoryBudget(int64_t total) : total_(total) {}
  int64_t held() const { return held_; }

 private:
  const int64_t total_;
  std::atomic<int64_t> held_ = 0;
};

}  // namespace smalti::server
