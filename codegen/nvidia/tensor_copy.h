#pragma once

// Streams on Hopper. Each has a producer warp of its own, which runs through the block's tasks
// ahead of the crew and has the copy engine fill a ring of stages. The n-th tile of a block goes
// to stage n % stages, in the phase n / stages of that stage's two barriers. A stream of constants
// does not wait for the kernel before, so weights arrive while that one is still running.

#include "codegen/compile.h"
#include "codegen/gpu/thread.h"

namespace smalti::codegen {

TensorMap tensorMapOf(const Stream& stream, const StreamPlan& plan);

/// Run by every thread, before anything else.
void initialiseBarriers(Thread& thread);

/// Calls its argument for each task of the block, with the task bound.
using TaskLoop = std::function<void(const std::function<void()>&)>;

/// The whole life of a stream's producer warp.
void produce(Thread& thread, int stream, const TaskLoop& forEachTask);

/// The crew's side; `count` is the number of the block's tiles that came before.
void waitForTile(Thread& thread, int stream, ir::Value count);
void releaseTile(Thread& thread, int stream, ir::Value count);

}  // namespace smalti::codegen
