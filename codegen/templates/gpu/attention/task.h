#pragma once

// What a task of attention takes: its queries, and its tiles of keys in their order.

#include "codegen/templates/gpu/attention/running_softmax.h"
#include "codegen/templates/gpu/attention/tiling.h"

namespace smalti::internal::codegen {

/// The tiles of keys that a task takes. The last `trailing` come first, backwards, so that only
/// step zero can have a partial tile. The rest follow in order, and those after `masked` steps are
/// plain.
///
///   tile   0 1 2 3 4 5 6     . empty   m masked   p plain
///          . m p p m m .
///   step     2 3 4 1 0
struct Visit {
  Expr first, steps, trailing, masked;
  /// The keys of the task's share, if they are divided. Step zero's tile may lie outside it.
  Expr firstKey = 0, endKey;

  Expr tileAt(const Expr& step) const {
    return first + where(step < trailing, steps - 1 - step, step - trailing);
  }
};

struct AttentionTask {
  /// Declares the tasks and the tile axes.
  AttentionTask(Builder& b, const Problem& problem, const AttentionTiling& tiling);
  /// Declares only the tile axes. The caller must set the visit, and the keys of step zero.
  AttentionTask(Builder& b, const Attention& anchor, const AttentionTiling& tiling);

  RunningSoftmax::Keys placeFirst(RunningSoftmax& softmax) const {
    return softmax.place(firstKeys, firstExist);
  }
  /// Writes the loops over the other steps.
  void forEachLaterStep(
      Builder& b, RunningSoftmax& softmax,
      const std::function<void(const Expr& step, const RunningSoftmax::Keys&)>& attend) const;

  /// What the task stores, from the weighted sum of its values: the results, or a share's sums.
  Exprs finish(RunningSoftmax& softmax, const Expr& mixed) const;
  Exprs resultsOf(const softmax::Sums& share) const;
  /// Stores those for the queries at `rows`.
  void store(Builder& b, const Stage& stage, Point rows, const Exprs& results) const;

  /// The tile axes of queries, keys, the width of those, and the width of values.
  Expr i, j, d, f;
  Expr firstQuery, share;
  Expr hasKeys;     ///< Whether the share starts before the last key. Only if the keys are divided.
  Point head, row;  ///< The second also picks the query at `i`
  Visit visit;
  Expr firstKeys, firstExist;  ///< At `j`, the keys of step zero, and whether each is one to take
};

}  // namespace smalti::internal::codegen
