#include "engine/devices/cpu/shared_pools.h"

#include <algorithm>
#include <condition_variable>
#include <map>

#include "engine/support/stop.h"
#include "ops/support/fork.h"

namespace smalti::internal::engine {
namespace {

constexpr std::chrono::milliseconds stopCheckPeriod{10};

constinit ops::ForkSafeMutex knownMutex;

std::map<Processors, std::weak_ptr<SharedPools>>& knownPools() {
  static std::map<Processors, std::weak_ptr<SharedPools>> known;
  return known;
}

}  // namespace

struct SharedPools::Supply {
  ops::Process process;
  std::mutex mutex;
  std::condition_variable changed;
  int busyThreads = 0;
  std::vector<const Turn*> waiting;  ///< In the order in which they came
  std::list<SharedPool> idle;  ///< The last to be used comes first, since it may still be awake

  bool hasRoom(int threads, int cores) const {
    return busyThreads == 0 || busyThreads + threads <= cores;
  }
};

SharedPools::SharedPools(Processors processors, int cores)
    : processors_(std::move(processors)), cores_(cores), supply_(new Supply) {}

SharedPools::~SharedPools() {
  if (Supply* supply = supply_; supply->process.isCurrent()) delete supply;
}

SharedPools::Supply& SharedPools::supply() {
  Supply* known = supply_;
  if (known->process.isCurrent()) return *known;
  auto fresh = std::make_unique<Supply>();
  return supply_.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

std::shared_ptr<SharedPools> SharedPools::ofThisThread() {
  const Processors processors = allowedProcessors();
  const std::scoped_lock lock(knownMutex);
  std::weak_ptr<SharedPools>& known = knownPools()[processors];
  std::shared_ptr<SharedPools> pools = known.lock();
  if (!pools) known = pools = std::make_shared<SharedPools>(processors, availableCores());
  return pools;
}

void SharedPools::releaseIdleScratch() {
  const std::scoped_lock lock(knownMutex);
  for (const auto& [processors, known] : knownPools()) {
    const std::shared_ptr<SharedPools> pools = known.lock();
    if (!pools) continue;
    Supply& supply = pools->supply();
    const std::scoped_lock supplyLock(supply.mutex);
    for (SharedPool& idle : supply.idle) idle.scratch = {};
  }
}

SharedPools::Turn::Turn(SharedPools& pools, int threads) : supply_(pools.supply()) {
  std::unique_lock lock(supply_.mutex);
  const auto isDue = [&] {
    return supply_.waiting.front() == this && supply_.hasRoom(threads, pools.cores_);
  };
  const auto leaveLine = [&] {
    std::erase(supply_.waiting, this);
    if (!supply_.waiting.empty()) supply_.changed.notify_all();
  };
  supply_.waiting.push_back(this);
  while (!isDue() && !supply_.changed.wait_for(lock, stopCheckPeriod, isDue)) {
    lock.unlock();  // The check may call the user's code
    try {
      checkStop();
    } catch (...) {
      lock.lock();
      leaveLine();
      throw;
    }
    lock.lock();
  }
  leaveLine();
  take(pools, threads, lock);
}

SharedPools::Turn::Turn(SharedPools& pools, int threads, std::try_to_lock_t)
    : supply_(pools.supply()) {
  std::unique_lock lock(supply_.mutex);
  if (supply_.waiting.empty() && supply_.hasRoom(threads, pools.cores_)) take(pools, threads, lock);
}

void SharedPools::Turn::take(const SharedPools& pools, int threads,
                             std::unique_lock<std::mutex>& lock) {
  const auto idle = std::ranges::find(supply_.idle, threads, &SharedPool::threads);
  if (idle != supply_.idle.end()) {
    held_.splice(held_.end(), supply_.idle, idle);
  } else {
    held_.emplace_back(threads, pools.processors_);
  }
  supply_.busyThreads += threads;
  lock.unlock();
  shared().pool.wake();
}

SharedPools::Turn::~Turn() {
  if (held_.empty()) return;
  shared().pool.rest();
  const std::scoped_lock lock(supply_.mutex);
  supply_.busyThreads -= shared().threads;
  supply_.idle.splice(supply_.idle.begin(), held_);
  supply_.changed.notify_all();
}

}  // namespace smalti::internal::engine
