#pragma once

// What the passes for quantised matmuls share.

#include "engine/compiler/passes/analysis/queries.h"

namespace smalti::internal::engine {

/// Whether its right operand is a constant, and the same for all of its batch.
bool hasFixedWeights(const Graph& graph, const MatmulParts& parts);

bool variesOnlyAlong(const Expr& value, const Exprs& axes);

struct Scaled {
  Expr steps;
  Expr scale;
};

/// `value` as something of which `stepsOf` makes steps, times factors that vary only along
/// `scaleAxes`. `stepsOf` gives no expression for anything else.
std::optional<Scaled> asScaled(const Expr& value, const Exprs& scaleAxes,
                               const std::function<Expr(const Expr&)>& stepsOf);

/// Redefines the matmul `id` as the sums, in `sumType`, of the products of its operands' steps,
/// followed by a Map that scales them and adds the bias.
void multiplySteps(Graph& graph, ValueId id, const Scaled& left, const Scaled& right,
                   ElementType sumType);

}  // namespace smalti::internal::engine
