#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/devices/common/device.h"
#include "engine/support/settings.h"
#include "ops/graph/graph.h"

namespace smalti::internal::tests {

/// `gpu`, claiming to have fewer SMs, so that small models get the persistent kernels
/// of large ones.
std::shared_ptr<const engine::Device> withProcessors(
    const std::shared_ptr<const engine::Device>& gpu, int processors);

/// The first seed of a random test, and the one after its last: the usual few, unless the
/// environment has a range, as in SMALTI_RANDOM_SEEDS=5000-20000.
std::pair<unsigned, unsigned> randomSeeds(unsigned usualCount);

struct CheckedRun {
  /// The names of the programs that were loaded, separated by spaces.
  std::string programs;
  /// An error's message, or how the outputs differ; empty if all is well.
  std::string failure;
};

/// Runs `graph` on `device` and compares its outputs with `expected`, which is usually what
/// ops::interpret gives. The device's memory starts out as NaNs, so that what an earlier run left
/// cannot stand in for a missing store.
CheckedRun runAndCompare(const ops::Graph& graph, std::shared_ptr<const engine::Device> device,
                         const std::vector<ops::Tensor>& inputs,
                         const std::vector<ops::Tensor>& expected,
                         const engine::Settings& settings = {});

}  // namespace smalti::internal::tests
