#pragma once

// The loop of attention on a GPU, as FlashAttention does it. A task keeps a tile of queries and
// goes through the keys once. While its threads turn one tile of scores into weights, the MMA unit
// applies the previous tile's weights to the values. It skips the tiles that a mask empties, and
// evaluates the mask only in those that it touches.

#include "codegen/templates/gpu/attention/task.h"

namespace smalti::internal::codegen {

/// A pipeline with a step for each of the task's tiles of keys.
struct KeyTiles {
  Expr tile;
  Expr source;  ///< If the consumer makes each tile from that of another pipeline
};

struct AttentionTiles {
  Expr queries;
  KeyTiles keys, values;
};

AttentionTiles pipelineOperands(Builder& b, const Problem& problem, const AttentionTiling& tiling,
                                const AttentionTask& task);

/// The sum of weight * value over the keys, for each query.
Expr mainLoop(Builder& b, const Problem& problem, const AttentionTiling& tiling,
              const AttentionTask& task, RunningSoftmax& softmax, const AttentionTiles& tiles);

}  // namespace smalti::internal::codegen
