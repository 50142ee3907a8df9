#pragma once

// The measurements of `bench`.

#include <smalti/session.h>

#include "cli/reports/reports.h"

namespace smalti::cli {

double secondsOf(const std::function<void()>& work);

/// A run's tensors, all in one kind of memory.
struct Operands {
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
};

/// The inputs, and new outputs of the right shapes. It compiles what they need.
Operands hostOperands(Session& session, const Model& model, std::vector<Tensor> inputs);
Operands copyTo(Location location, const Model& model, const Operands& host);

/// Times the first run, and then makes `runs` more or, without that, as many as `seconds` allow.
WarmUp warmUp(Session& session, const Operands& device, std::optional<int> runs, double seconds);

/// Sets the median and the 99th percentile.
void timeOnDevice(Session& session, const Operands& device, double seconds, Figures& figures);

/// Blocking runs, one after another.
Load timeBlocking(Session& session, const Operands& operands, double seconds);

/// The same on `threads` threads at once, each with a session and tensors of its own.
Load timeConcurrently(const Model& model, const Operands& host, int threads, double seconds);

/// Leaves `host` with the outputs of a pipelined run, which is the likeliest to show a race.
void timeTransfers(Session& session, const Model& model, const Operands& host, double seconds,
                   GpuFigures& gpu);

/// Of this process. Nothing if the system does not say.
std::optional<HostMemory> hostMemory();

}  // namespace smalti::cli
