#pragma once

#include <smalti/tools.h>

namespace smalti::cli {

/// What `bench` measures.
struct Figures {
  std::string device;
  double medianSeconds = 0;  ///< Of a run among others, with its data on the device
  double p99Seconds = 0;     ///< Of a run alone, likewise
  double hostSeconds = 0;    ///< The median of a run from host memory to host memory
  double compileSeconds = 0;
  std::optional<int64_t> deviceBytes;
  PlanReport plan;
};

std::string toJson(const Figures& figures, bool withKernels);

/// A profiled plan as Chrome trace events, which Perfetto opens: each kernel lasts as long as it
/// does alone, and starts when its stream and its waits allow.
std::string toTrace(const PlanReport& plan);

}  // namespace smalti::cli
