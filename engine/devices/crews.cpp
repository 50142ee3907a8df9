#include "engine/devices/crews.h"

#include <algorithm>
#include <condition_variable>
#include <map>

#include "engine/devices/host_device.h"
#include "ops/fork.h"

namespace smalti::engine {

void Scratch::reserve(std::span<const Launch> launches, int threads) {
  int64_t bytes = 0;
  for (const Launch& launch : launches) bytes = std::max(bytes, alignUp(launch.localBytes));
  if (bytes <= bytesEach_) return;
  memory_ = allocateHost(bytes * threads);
  bytesEach_ = bytes;
}

struct Crews::Supply {
  ops::Process process;
  std::mutex mutex;
  std::condition_variable changed;
  int busyThreads = 0;
  uint64_t asked = 0;
  uint64_t admitted = 0;
  std::list<Crew> idle;  ///< The last to be used comes first, since it may still be awake
};

Crews::Crews(Processors processors, int cores)
    : processors_(std::move(processors)), cores_(cores), supply_(new Supply) {}

Crews::~Crews() {
  if (Supply* supply = supply_; supply->process.isCurrent()) delete supply;
}

Crews::Supply& Crews::supply() {
  Supply* known = supply_;
  if (known->process.isCurrent()) return *known;
  auto fresh = std::make_unique<Supply>();
  return supply_.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

std::shared_ptr<Crews> Crews::ofThisThread() {
  static ops::ForkSafeMutex mutex;
  static std::map<Processors, std::weak_ptr<Crews>> known;
  const Processors processors = allowedProcessors();
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Crews> crews = known[processors].lock();
  if (!crews) known[processors] = crews = std::make_shared<Crews>(processors, availableCores());
  return crews;
}

Crews::Turn::Turn(Crews& crews, int threads) : supply_(crews.supply()) {
  std::unique_lock lock(supply_.mutex);
  const uint64_t place = supply_.asked++;
  supply_.changed.wait(lock, [&] {
    return supply_.admitted == place &&
           (supply_.busyThreads == 0 || supply_.busyThreads + threads <= crews.cores_);
  });
  if (++supply_.admitted != supply_.asked) supply_.changed.notify_all();
  const auto idle = std::ranges::find(supply_.idle, threads, &Crew::threads);
  if (idle != supply_.idle.end()) {
    held_.splice(held_.end(), supply_.idle, idle);
  } else {
    held_.emplace_back(threads, crews.processors_);
  }
  supply_.busyThreads += threads;
  lock.unlock();
  crew().pool.wake();
}

Crews::Turn::~Turn() {
  crew().pool.rest();
  const std::scoped_lock lock(supply_.mutex);
  supply_.busyThreads -= crew().threads;
  supply_.idle.splice(supply_.idle.begin(), held_);
  supply_.changed.notify_all();
}

}  // namespace smalti::engine
