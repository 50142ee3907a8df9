#pragma once

// Streams on Hopper. Each has a producer warp of its own, which runs through the block's tasks
// ahead of the crew and has the copy engine fill a ring of stages. Each stage has a barrier that
// says "full" and one that says "empty", whose phases count the rounds. A stream of constants does
// not wait for the kernel before, so weights arrive while that one is still running.

#include "codegen/backends/compile.h"
#include "codegen/backends/gpu/ring.h"

namespace smalti::codegen {

TensorMap tensorMapOf(const Stream& stream, const StreamPlan& plan);

/// Run by every thread, before anything else.
void initialiseBarriers(Thread& thread);

/// Calls its argument for each task of the block, with the task bound.
using TaskLoop = std::function<void(const std::function<void()>&)>;

/// The whole life of a stream's producer warp.
void produce(Thread& thread, int stream, const TaskLoop& forEachTask);

/// The crew's side.
void waitForTile(Thread& thread, int stream, RingCursor::Place place);
void releaseTile(Thread& thread, int stream, RingCursor::Place place);

}  // namespace smalti::codegen
