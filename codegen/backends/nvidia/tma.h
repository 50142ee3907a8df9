#pragma once

// Pipelines that TMA fetches. Each has a producer warp of its own, which runs through the block's
// tasks ahead of the consumer and has TMA fill a ring of stages. Each stage has a barrier that says
// "full" and one that says "empty", whose phases count the rounds. A pipeline of constants does not
// wait for the kernel before, so weights arrive while that one is still running.

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// Run by every thread, before anything else. It also covers the barrier of a SumAcrossCluster.
void initialiseBarriers(Thread& thread);

/// The whole life of the producer warps. Their tensor maps are the function's last parameters.
void lowerProducers(Thread& thread);

/// The consumer's side.
std::unique_ptr<CopyLowering> createTmaCopies(Thread& thread, std::span<PipelineState> states);

}  // namespace smalti::internal::codegen
