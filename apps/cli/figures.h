#pragma once

#include <smalti/tools.h>

namespace smalti::cli {

/// Other ways from host memory to host memory; the time for each request.
struct TransferFigures {
  double pinnedSeconds;
  double pinnedPipelinedSeconds;
  double pipelinedSeconds;
};

/// What `bench` measures.
struct Figures {
  std::string device;
  double medianSeconds = 0;  ///< Of a run among others, with its data on the device
  double p99Seconds = 0;     ///< Of a run alone, likewise
  double hostSeconds = 0;    ///< The median of a run from host memory to host memory
  double compileSeconds = 0;
  // Only a GPU has these three.
  std::optional<int64_t> deviceBytes;  ///< Without `tensorBytes`
  std::optional<int64_t> tensorBytes;  ///< What the inputs and outputs take there
  std::optional<TransferFigures> transfers;
  PlanReport plan;
};

std::string toJson(const Figures& figures, bool withKernels);

/// A profiled plan as Chrome trace events, which Perfetto opens: each kernel lasts as long as it
/// does alone, and starts when its stream and its waits allow.
std::string toTrace(const PlanReport& plan);

}  // namespace smalti::cli
