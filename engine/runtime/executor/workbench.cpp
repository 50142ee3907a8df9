#include "engine/runtime/executor/workbench.h"

#include <algorithm>
#include <array>

namespace smalti::internal::engine {
namespace {

std::vector<Launch> chainOf(Launch launch, int length) {
  launch.stream = 0;
  launch.after.clear();
  return std::vector<Launch>(length, launch);
}

}  // namespace

void Workbench::run(const Launch& launch) const {
  queue.record(chainOf(launch, 1), true)->replay();
}

double Workbench::time(const Launch& launch) const {
  // A short kernel is timed in a chain, which spreads the cost of starting and of the clock.
  constexpr double chainSeconds = 1e-3;
  constexpr double longestChain = 20;
  run(launch);
  const double once = queue.time([&] { run(launch); });
  const int length = static_cast<int>(std::clamp(chainSeconds / once, 1.0, longestChain));
  const std::unique_ptr<Recording> chain = queue.record(chainOf(launch, length), false);

  std::array<double, 5> rounds{};
  for (double& seconds : rounds) {
    // A GPU is kept busy while the host enqueues, or the clock would count the host's time.
    if (device.target().isGpu()) chain->replay();
    seconds = queue.time([&] { chain->replay(); }) / length;
  }
  std::sort(rounds.begin(), rounds.end());
  return rounds[rounds.size() / 2];
}

}  // namespace smalti::internal::engine
