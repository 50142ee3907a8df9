#pragma once

// The bookkeeping of buffers, for passes that move work between kernels.

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// The position of a buffer in a kernel, which gains it if need be.
int positionOf(codegen::Kernel& kernel, const codegen::Buffer& buffer);

/// Gives `kernel` the buffers of `other` too, and renumbers `other` to match.
void adoptBuffers(codegen::Kernel& kernel, codegen::Kernel& other);

bool readsWhatItStores(codegen::Kernel& kernel);

/// Drops the stores that nothing reads, and then the buffers that a kernel no longer touches.
void dropUnusedBuffers(FusedModel& model);

/// For each value: its own kernel, those that read it, and its output ports.
std::vector<int> countUsers(const FusedModel& model);

/// Gives one kernel for a kernel and the next, or nothing.
using Joiner =
    std::function<std::optional<codegen::Kernel>(const codegen::Kernel&, const codegen::Kernel&)>;

/// Joins what it can, and then drops the unused buffers.
void joinNeighbours(FusedModel& model, const Joiner& join);

}  // namespace smalti::internal::engine
