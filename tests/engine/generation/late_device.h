#pragma once

#include <atomic>
#include <deque>
#include <map>

#include "ops/support/error.h"
#include "tests/support/forwarding_device.h"

namespace smalti::internal::tests {

/// Its queues do each piece of work as late as a GPU may: only when the host waits for it.
class LateDevice : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  struct Record {
    std::atomic<int> recordings = 0;
    /// The waits for a mark that had later work behind it.
    std::atomic<int> overlaps = 0;
    /// Set it to make one replay throw.
    std::atomic<bool> fails = false;
  };
  mutable Record record;

  std::unique_ptr<engine::Queue> createQueue() const override {
    return std::make_unique<LateQueue>(ForwardingDevice::createQueue(), record);
  }

 private:
  class LateQueue : public engine::Queue {
   public:
    LateQueue(std::unique_ptr<engine::Queue> queue, Record& record)
        : queue_(std::move(queue)), record_(record) {}

    std::unique_ptr<engine::Recording> record(std::span<const engine::Launch> launches,
                                              bool) override {
      ++record_.recordings;
      return std::make_unique<LateRecording>(*this, launches);
    }
    void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
      work_.emplace_back([=, this] { queue_->copy(to, from, bytes); });
    }
    void mark(size_t number) override { marks_[number] = done_ + work_.size(); }
    void await(size_t number) override {
      runUntil(marks_.at(number));
      record_.overlaps += work_.empty() ? 0 : 1;
    }
    void finish() override { runUntil(done_ + work_.size()); }
    void divert(engine::ForeignStream, const std::function<void()>&) override {
      ops::internalError("not expected");
    }
    double time(const std::function<void()>&) override { ops::internalError("not expected"); }
    void follow(engine::Queue&) override { ops::internalError("not expected"); }

   private:
    struct LateRecording : engine::Recording {
      LateRecording(LateQueue& owner, std::span<const engine::Launch> all)
          : owner(owner), launches(all.begin(), all.end()) {}
      void rebind(int position, const engine::Launch& launch) override {
        launches[position] = launch;
      }
      void replay() override {
        if (owner.record_.fails.exchange(false)) ops::internalError("the launch failed");
        owner.work_.emplace_back(
            [&queue = *owner.queue_, now = launches] { queue.record(now, false)->replay(); });
      }
      LateQueue& owner;
      std::vector<engine::Launch> launches;
    };

    void runUntil(size_t end) {
      for (; done_ < end; ++done_, work_.pop_front()) work_.front()();
    }

    std::unique_ptr<engine::Queue> queue_;
    Record& record_;
    std::deque<std::function<void()>> work_;
    size_t done_ = 0;
    std::map<size_t, size_t> marks_;
  };
};

}  // namespace smalti::internal::tests
