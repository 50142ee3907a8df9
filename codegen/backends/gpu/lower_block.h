#pragma once

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// Calls `body` with each task of this block bound, from the one at `first` in steps of `stride`.
/// `body` is given the task's position among the block's.
void forEachTask(Thread& thread, ir::Value first, int stride,
                 const std::function<void(ir::Value ordinal)>& body);

/// Emits the life of a consumer's thread: the program's body, for each of its consumer's tasks.
void lowerConsumer(Thread& thread);

}  // namespace smalti::internal::codegen
