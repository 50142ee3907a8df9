#include "ops/support/fork.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <latch>
#include <optional>
#include <thread>

#include "engine/devices/cpu/shared_pools.h"
#include "ops/support/error.h"
#include "ops/support/parallel.h"
#include "tests/support/child_process.h"

namespace smalti::internal::engine {
namespace {

using namespace tests;
using ops::Error;
using ops::ForkDelay;
using ops::ForkSafeMutex;

/// Returns only if two threads take part.
void meetOn(SharedPools& pools) {
  std::latch both(2);
  const ThreadPool::Body meet = [](const void* latch, int, int64_t, int64_t) {
    static_cast<std::latch*>(const_cast<void*>(latch))->arrive_and_wait();
  };
  SharedPools::Turn(pools, 2).shared().pool.run(2, meet, &both);
}

TEST(Fork, AChildHasThreadsOfItsOwnEvenIfItsParentsAreAllTaken) {
  std::optional<SharedPools> pools(std::in_place, allowedProcessors(), 2);
  meetOn(*pools);
  const auto meetAndLeave = [&] {
    meetOn(*pools);
    pools.reset();
  };
  inForkedChild(meetAndLeave);
  inForkedChild([&] { pools.reset(); });
  {
    const SharedPools::Turn taken(*pools, 2);
    inForkedChild([&] {
      meetOn(*pools);
      inForkedChild(meetAndLeave);
    });
  }
  meetOn(*pools);
}

TEST(Fork, WaitsForAMutexAndForTheHelpersOfItsHolder) {
  ForkSafeMutex outer, inner;
  int halves = 0;
  std::latch started(1);
  const std::jthread holder([&] {
    const std::scoped_lock lock(outer);
    ++halves;
    started.count_down();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));  // For the fork to begin
    parallelFor(2, [&](size_t) { const std::scoped_lock nested(inner); });
    ++halves;
  });
  started.wait();
  inForkedChild([&] {
    const std::scoped_lock first(outer), second(inner);
    EXPECT_EQ(halves, 2);
  });
}

TEST(Fork, AChildThatCouldNotWaitRefusesOnlyWhatWasLeftLocked) {
  ForkSafeMutex held, free;
  std::latch locked(1), forked(1);
  const std::jthread holder([&] {
    const std::scoped_lock lock(held);
    locked.count_down();
    forked.wait();
  });
  locked.wait();
  const ForkDelay ownDelay;
  inForkedChild([&] {
    const std::scoped_lock lock(free);
    EXPECT_THAT([&] { held.lock(); }, testing::ThrowsMessage<Error>(testing::HasSubstr("forked")));
  });
  forked.count_down();
}

}  // namespace
}  // namespace smalti::internal::engine
