#pragma once

// Plans and measurements, as `inspect` and `bench` show them.

#include <smalti/tools.h>

#include "cli/reports/inputs_report.h"

namespace smalti::cli {

/// "54 kernels in 2 streams for sm_90a at batch=1"
std::string describePlan(const PlanReport& plan);
/// The sizes of the weights and the arena.
std::string describeMemory(const PlanReport& plan);

/// Every kernel with its nodes, and every refused fusion.
std::string planText(const PlanReport& plan);
/// A table of a profiled plan's kernels.
std::string profileText(const PlanReport& plan);

/// An HTML page that needs no other file and runs no script: the graph, the streams and the arena
/// as drawings, and the kernels as a table. `inputs` are those of the run, if there was one.
std::string planPage(const PlanReport& plan, const std::string& title,
                     const std::vector<InputReport>& inputs);

struct WarmUp {
  double firstSeconds = 0;
  int64_t runs = 0;  ///< After the first
  double lastSeconds = 0;
};

/// Blocking runs from host memory to host memory, by so many callers at once.
struct Load {
  int threads = 1;
  double runsPerSecond = 0;
  double medianSeconds = 0;
  double p99Seconds = 0;
};

struct HostMemory {
  int64_t residentBytes = 0;
  int64_t peakBytes = 0;  ///< Since the process started
};

/// What only a GPU has.
struct GpuFigures {
  int64_t tensorBytes = 0;  ///< What the inputs and outputs take there
  int64_t deviceBytes = 0;  ///< Without those
  // Other ways from host memory to host memory; the time for each request.
  double pinnedSeconds = 0;
  double pinnedPipelinedSeconds = 0;
  double pipelinedSeconds = 0;
};

/// What `bench` measures.
struct Figures {
  std::string device;
  std::vector<InputReport> inputs;
  std::vector<std::string> states;
  WarmUp warmUp;
  double medianSeconds = 0;  ///< Of a run among others, with its data on the device
  double p99Seconds = 0;     ///< Of a run alone, likewise
  double hostSeconds = 0;    ///< The median of a run from host memory to host memory
  double compileSeconds = 0;
  Load load;
  std::optional<HostMemory> hostMemory;
  std::optional<GpuFigures> gpu;
  PlanReport plan;
};

std::string toJson(const Figures& figures, bool withKernels);

/// A profiled plan as Chrome trace events, which Perfetto opens: each kernel lasts as long as it
/// does alone, and starts when its stream and its waits allow.
std::string toTrace(const PlanReport& plan);

}  // namespace smalti::cli
