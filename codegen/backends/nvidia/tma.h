#pragma once

// Pipelines on Hopper. Each has a producer warp of its own, which runs through the block's tasks
// ahead of the consumer and has TMA fill a ring of stages. Each stage has a barrier that
// says "full" and one that says "empty", whose phases count the rounds. A pipeline of constants
// does not wait for the kernel before, so weights arrive while that one is still running.

#include "codegen/backends/compile.h"
#include "codegen/backends/gpu/ring.h"

namespace smalti::internal::codegen {

TensorMap tensorMapOf(const Pipeline& pipeline, const PipelinePlan& plan);

/// Run by every thread, before anything else.
void initialiseBarriers(Thread& thread);

/// Calls its argument for each task of the block, with the task bound.
using TaskLoop = std::function<void(const std::function<void()>&)>;

/// The whole life of a pipeline's producer warp.
void produce(Thread& thread, int pipeline, const TaskLoop& forEachTask);

/// The consumer's side.
void waitForTile(Thread& thread, int pipeline, RingCursor::Place place);
void releaseTile(Thread& thread, int pipeline, RingCursor::Place place);

}  // namespace smalti::internal::codegen
