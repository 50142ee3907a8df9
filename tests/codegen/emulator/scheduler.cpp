// Each thread is a fiber that runs until it must wait. Warps have random priorities, and the first
// one that can run does, so that some get as far ahead of the others as the kernel's
// synchronisation lets them. A copy lands only when nothing else can happen.

#include <algorithm>
#include <bit>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>

#include "tests/codegen/emulator/machine.h"

namespace smalti::internal::emulator {
namespace {

using boost::context::fiber;
using boost::context::stack_context;

/// Guarded stacks, kept for the next cluster since mapping one costs more than running a thread.
class StackPool {
 public:
  struct Allocator {
    StackPool* pool;

    stack_context allocate() const {
      if (pool->spare_.empty()) return pool->source_.allocate();
      const stack_context stack = pool->spare_.back();
      pool->spare_.pop_back();
      return stack;
    }
    void deallocate(const stack_context& stack) const { pool->spare_.push_back(stack); }
  };

  ~StackPool() {
    for (stack_context& stack : spare_) source_.deallocate(stack);
  }

 private:
  /// Unoptimised code gives most values a stack slot of their own.
  boost::context::protected_fixedsize_stack source_{size_t{2} << 20};
  std::vector<stack_context> spare_;
};

thread_local StackPool stacks;
thread_local Thread* running = nullptr;
/// Where the running thread goes when it sleeps or ends.
thread_local fiber* schedulerOfRunning = nullptr;

void finishThread(Thread& thread) {
  Cluster& cluster = thread.cluster();
  if (thread.matrixAwaited < thread.matrixIssued) internalError("exits with a wgmma in flight");
  if (!thread.copies.empty()) internalError("exits with a cp.async in flight");
  thread.warp->live &= ~thread.laneBit();
  if (thread.warp->arrived == thread.warp->live) thread.warp->meeting.wakeAll();
  --thread.block->liveThreads;
  --cluster.liveThreads;
  if (thread.clusterRound == cluster.barrier.round) --cluster.barrier.arrived;
  cluster.tryToEndBarrierRound();
}

class Scheduler {
 public:
  Scheduler(Cluster& cluster, const uint64_t* arguments)
      : cluster_(cluster), arguments_(arguments), fibers_(cluster.liveThreads) {
    drawPriorities();
  }

  void run() {
    while (cluster_.liveThreads > 0 || !cluster_.copies.empty()) {
      const auto next = std::find_if(warps_.begin(), warps_.end(),
                                     [](const Warp* warp) { return warp->ready != 0; });
      if (next != warps_.end()) {
        runWarp(**next);
        if (cluster_.random(meanTurnsBetweenDraws) == 0) drawPriorities();
      } else if (!cluster_.copies.empty()) {
        landOneCopy();
      } else {
        internalError("deadlock{}", describeSleepers());
      }
    }
  }

 private:
  static constexpr int meanTurnsBetweenDraws = 128;

  void shuffle(auto begin, auto end) {
    for (; begin != end; ++begin) std::iter_swap(begin, begin + cluster_.random(end - begin));
  }

  /// Half of the time, whole blocks run ahead of others.
  void drawPriorities() {
    std::vector<Block*> blocks;
    for (Block& block : cluster_.blocks) blocks.push_back(&block);
    shuffle(blocks.begin(), blocks.end());
    warps_.clear();
    for (Block* block : blocks) {
      for (Warp& warp : block->warps) warps_.push_back(&warp);
      shuffle(warps_.end() - std::ssize(block->warps), warps_.end());
    }
    if (cluster_.random(2) == 0) shuffle(warps_.begin(), warps_.end());
  }

  void runWarp(Warp& warp) {
    while (warp.ready != 0) {
      const int start = cluster_.random(warp.threads.size());
      const int lane = (start + std::countr_zero(std::rotr(warp.ready, start))) % widestWarp;
      warp.ready &= ~warp.threads[lane].laneBit();
      resume(warp.threads[lane]);
    }
  }

  void resume(Thread& thread) {
    fiber& own = fibers_[thread.block->rank * cluster_.launch.threads + thread.index];
    if (!own) {
      own = fiber(std::allocator_arg, StackPool::Allocator{&stacks},
                  [this, &thread](fiber&& scheduler) {
                    schedulerOfRunning = &scheduler;
                    runThread(thread);
                    return std::move(scheduler);
                  });
    }
    running = &thread;
    own = std::move(own).resume();
    if (failure_) fail(thread, thread.position, *failure_);
  }

  void runThread(Thread& thread) {
    try {
      cluster_.kernel.run(arguments_);
      finishThread(thread);
    } catch (const std::exception& error) {
      failure_ = error.what();
    }
  }

  /// Prefers one that is being waited for, so that one that is not stays in flight.
  void landOneCopy() {
    std::vector<Copy>& copies = cluster_.copies;
    const auto awaitedEnd = std::partition(copies.begin(), copies.end(), [](const Copy& copy) {
      return !copy.barrier->sleepers.empty();
    });
    const auto choices = awaitedEnd == copies.begin() ? copies.size() : awaitedEnd - copies.begin();
    std::swap(copies[cluster_.random(choices)], copies.back());
    try {
      land(copies.back());
    } catch (const ops::Error& error) {
      fail(*copies.back().issuer, copies.back().position, error.what());
    }
    copies.pop_back();
  }

  [[noreturn]] void fail(const Thread& thread, int position, std::string_view message) const {
    internalError("block {}, thread {}: {}\n  at {}", thread.block->index, thread.index, message,
                  cluster_.kernel.describe(position));
  }

  /// A line for each run of threads in the same state.
  std::string describeSleepers() const {
    const auto stateOf = [](const Thread& thread) {
      return thread.exited() ? std::pair(std::string(), -1)
                             : std::pair((*thread.awaited)(), thread.position);
    };
    std::string text;
    for (const Block& block : cluster_.blocks) {
      for (size_t first = 0, end = 0; first < block.threads.size(); first = end) {
        const auto state = stateOf(block.threads[first]);
        while (end < block.threads.size() && stateOf(block.threads[end]) == state) ++end;
        text += fmt::format("\n  block {}, threads {}-{} ", block.index, first, end - 1);
        text += block.threads[first].exited() ? "have exited"
                                              : fmt::format("wait for {}\n    at {}", state.first,
                                                            cluster_.kernel.describe(state.second));
      }
    }
    return text;
  }

  Cluster& cluster_;
  const uint64_t* arguments_;
  std::vector<Warp*> warps_;  ///< In order of priority
  std::optional<std::string> failure_;
  std::vector<fiber> fibers_;
};

}  // namespace

void runCluster(Cluster& cluster, const uint64_t* arguments) {
  Scheduler(cluster, arguments).run();
}

Thread& runningThread() { return *running; }

void sleepOn(Signal& signal, Thread& thread, const std::function<std::string()>& awaited) {
  signal.sleepers.push_back(&thread);
  thread.awaited = &awaited;
  fiber& scheduler = *schedulerOfRunning;
  scheduler = std::move(scheduler).resume();
  schedulerOfRunning = &scheduler;
}

}  // namespace smalti::internal::emulator
