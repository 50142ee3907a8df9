#pragma once

// Float32 attention as split products. The consumer makes the pieces of each tile of values while
// the MMA unit computes its scores, and those of the next keys while it applies the weights.

#include "codegen/templates/gpu/attention/task.h"

namespace smalti::internal::codegen {

/// The sum of weight * value for each query, as the main loop gives it, except that a sum which is
/// not finite means nothing.
Expr splitLoop(Builder& b, const Problem& problem, const AttentionTiling& tiling,
               const AttentionTask& task, RunningSoftmax& softmax);

/// The sums of a task, key by key and with multiply-adds alone. Each thread works on its own, so
/// that those with rows to repair can call this.
softmax::Sums attendByMultiplyAdds(Builder& b, const Problem& problem, const AttentionTask& task);

}  // namespace smalti::internal::codegen
