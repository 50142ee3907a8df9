#include "engine/devices/cpu/cpu_device.h"

#include <algorithm>

#include "codegen/backends/cpu/host_code.h"
#include "engine/devices/cpu/host_device.h"
#include "engine/devices/cpu/shared_pools.h"
#include "engine/support/stop.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

constexpr int mostThreads = 1024;

struct CpuFunction : Function {
  explicit CpuFunction(std::string_view image) : code(image) {}
  codegen::HostCode code;
};

codegen::HostCode::Entry entryOf(const Launch& launch) {
  return static_cast<const CpuFunction&>(*launch.function).code.entry();
}

/// Forking and joining take about a microsecond on 2 threads and three on 16, and a core does
/// 50,000 of Launch::work in one.
bool isWorthSharing(const Launch& launch, int threads) {
  return launch.blocks > 1 && launch.work >= (32 + 8 * std::min(threads, 32)) << 10;
}

bool isWorthWaking(std::span<const Launch> launches, int threads) {
  int64_t work = 0;
  for (const Launch& launch : launches) work += isWorthSharing(launch, threads) ? launch.work : 0;
  return work >= leastWakingWork;
}

class CpuDevice : public HostDevice {
 public:
  CpuDevice(codegen::Target target, int threads)
      : target_(std::move(target)), threads_(threads), pools_(SharedPools::ofThisThread()) {}

  std::string name() const override { return "cpu"; }
  const codegen::Target& target() const override { return target_; }

  std::shared_ptr<const Function> load(std::string_view code, const Linkage&) const override {
    return std::make_shared<CpuFunction>(code);
  }

  void run(std::span<const Launch> launches, Scratch& scratch) const override {
    const StandardFloatMode mode;
    if (threads_ > 1 && isWorthWaking(launches, threads_)) {
      runShared(launches);
      return;
    }
    scratch.reserve(launches, 1);
    for (const Launch& launch : launches) {
      checkStop();
      entryOf(launch)(launch.words.data(), 0, launch.blocks, scratch.of(0));
    }
  }

 private:
  void runShared(std::span<const Launch> launches) const {
    SharedPools::Turn turn(*pools_, threads_);
    SharedPool& shared = turn.shared();
    shared.scratch.reserve(launches, threads_);
    for (const Launch& launch : launches) {
      checkStop();
      const auto call = [entry = entryOf(launch), words = launch.words.data(),
                         &scratch = shared.scratch](int thread, int64_t begin, int64_t end) {
        entry(words, begin, end, scratch.of(thread));
      };
      if (isWorthSharing(launch, threads_)) {
        shared.pool.run(launch.blocks, call);
      } else {
        call(0, 0, launch.blocks);
      }
    }
  }

  codegen::Target target_;
  int threads_;
  std::shared_ptr<SharedPools> pools_;
};

}  // namespace

std::shared_ptr<const Device> openCpu(int threads) {
  if (threads < 0 || threads > mostThreads) {
    ops::invalidInput("{} threads: the number must be from 1 to {}", threads, mostThreads);
  }
  return openCpu(codegen::hostTarget(threads > 0 ? threads : availableCores()));
}

std::shared_ptr<const Device> openCpu(const codegen::Target& target, int threads) {
  return std::make_shared<CpuDevice>(target, threads > 0 ? threads : target.processors);
}

}  // namespace smalti::internal::engine
