#pragma once

#include <array>
#include <map>

#include "settings.h"

namespace smalti::server {

/// How often something happened, and how long it took in all.
struct Tally {
  int64_t count = 0;
  int64_t nanoseconds = 0;

  void add(Clock::duration duration) {
    ++count;
    nanoseconds += std::chrono::nanoseconds(duration).count();
  }
};

/// The parts of a run: joining the inputs, computing, and parting the outputs.
struct Phases {
  Tally input;
  Tally infer;
  Tally output;
};

/// Of one version of a model, since the server started.
struct Statistics {
  static constexpr std::array latencyBounds = {1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025,
                                               0.05, 0.1,    0.25, 0.5,  1.0,    2.5,  10.0};

  // For each request that reached the queue. Those that share a run each count all of it.
  Tally success;
  Tally failure;
  Tally queue;
  Phases phases;
  /// The successes that took at most each bound, in seconds, and more than the one before.
  std::array<int64_t, latencyBounds.size() + 1> latencies{};

  int64_t rows = 0;
  int64_t runs = 0;
  std::map<int64_t, Phases> runsByRows;
  int64_t compilations = 0;
  int64_t lastRunMilliseconds = 0;  ///< Since 1970
  int64_t waiting = 0;
};

}  // namespace smalti::server
