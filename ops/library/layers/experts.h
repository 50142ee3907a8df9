#pragma once

// A mixture of experts, in which a token reads the weights of the experts that it chose and no
// others. With two of eight experts for each of T tokens:
//
//   experts, shares [T,2]     = the two best of the router's [T,8], and how much each counts
//   hidden          [T,2,I]   = the sum over h of x[t,h] * up[experts[t,s],i,h]
//   each            [T,2,H]   = the sum over i of act(hidden)[t,s,i] * down[experts[t,s],h,i]
//   result          [T,H]     = the sum over s of shares[t,s] * each[t,s,h]

#include "ops/library/operators.h"

namespace smalti::internal::inline ops {

/// Each is [token, slot].
struct Routing {
  Array experts, shares;
};

/// Takes the `count` highest of each row of `logits`, [token, expert]. Their shares come from
/// `weights`, or else from the softmax of the row. With `normalise`, a token's add up to one.
Routing routeTokens(const Array& logits, const Array& weights, int64_t count, bool normalise);

/// One linear layer of every expert.
struct ExpertLayer {
  Shape shape;  ///< [expert, output, input]
  /// An element of the weights. It is an expression, so that quantised ones stay packed.
  GraphBuilder::MapBody weight;
  Array bias;  ///< [expert, output], or absent
};

/// [token, slot, output], from an input that is [token, input] or [token, slot, input].
Array applyExperts(const Array& input, const Array& experts, const ExpertLayer& layer);

/// That, with `weights` of [expert, input, output], or of [expert, output, input] if `transposed`.
Array groupedMatmul(const Array& input, const Array& weights, const Array& experts,
                    const Array& bias, bool transposed);

/// From [token, slot, output] to [token, output].
Array mixExperts(const Array& outputs, const Routing& routing);

}  // namespace smalti::internal::inline ops
