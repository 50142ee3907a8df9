#include "engine/devices/crews.h"

#include <algorithm>
#include <map>

#include "engine/devices/host_device.h"

namespace smalti::engine {

void Scratch::reserve(std::span<const Launch> launches, int threads) {
  int64_t bytes = 0;
  for (const Launch& launch : launches) bytes = std::max(bytes, alignUp(launch.localBytes));
  if (bytes <= bytesEach_) return;
  memory_ = allocateHost(bytes * threads);
  bytesEach_ = bytes;
}

std::shared_ptr<Crews> Crews::ofThisThread() {
  static std::mutex mutex;
  static std::map<Processors, std::weak_ptr<Crews>> known;
  const Processors processors = allowedProcessors();
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Crews> crews = known[processors].lock();
  if (!crews) known[processors] = crews = std::make_shared<Crews>(processors, availableCores());
  return crews;
}

Crews::Turn::Turn(Crews& crews, int threads) : crews_(crews) {
  std::unique_lock lock(crews.mutex_);
  const uint64_t place = crews.asked_++;
  crews.changed_.wait(lock, [&] {
    return crews.admitted_ == place &&
           (crews.busyThreads_ == 0 || crews.busyThreads_ + threads <= crews.cores_);
  });
  if (++crews.admitted_ != crews.asked_) crews.changed_.notify_all();
  const auto idle = std::ranges::find(crews.idle_, threads, &Crew::threads);
  if (idle != crews.idle_.end()) {
    held_.splice(held_.end(), crews.idle_, idle);
  } else {
    held_.emplace_back(threads, crews.processors_);
  }
  crews.busyThreads_ += threads;
  lock.unlock();
  crew().pool.wake();
}

Crews::Turn::~Turn() {
  crew().pool.rest();
  const std::scoped_lock lock(crews_.mutex_);
  crews_.busyThreads_ -= crew().threads;
  crews_.idle_.splice(crews_.idle_.begin(), held_);
  crews_.changed_.notify_all();
}

}  // namespace smalti::engine
