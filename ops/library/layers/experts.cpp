#include "ops/library/layers/experts.h"

#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {

Routing routeTokens(const Array& logits, const Array& weights, int64_t count, bool normalise) {
  const ElementType wide = computeType(logits.type);
  logits.builder->require(boolean(count >= 1) & (logits.shape[1] >= count),
                          "k is {}, and there are {} experts", count, toString(logits.shape[1]));
  const Array experts = sortedPositions(logits, count, true);
  const auto chosen = [&](const Array& all) { return gatherElements(all, experts, 1); };
  if (!weights) {
    const Array scores = convert(logits, wide);
    return {experts, normalise ? softmax(chosen(scores), 1) : chosen(softmax(scores, 1))};
  }
  const Array shares = chosen(convert(weights, wide));
  if (!normalise) return {experts, shares};
  return {experts,
          elementwise({shares, reduce(shares, Reduction::Sum, {1}, true)}, [](const Exprs& x) {
            return where(equal(x[1], 0), zeroOf(x[0].type()), x[0] / x[1]);
          })};
}

// A Reduce, which suits few tokens. Where there are many, the pass groupExperts makes it a GEMM.
Array applyExperts(const Array& input, const Array& experts, const ExpertLayer& layer) {
  GraphBuilder& builder = *input.builder;
  const ElementType wide = computeType(input.type);
  const Shape shape = join(experts.shape, {layer.shape[1]});
  const auto expert = [&](const Exprs& i) {
    return checkedIndex(experts(part(i, 0, 2)), layer.shape[0]);
  };
  const Array sums = builder.reduce(wide, shape, Combiner::Sum, {layer.shape[2]},
                                    [&](const Exprs& i, const Exprs& k) {
                                      return input(join(part(i, 0, input.rank() - 1), k)) *
                                             cast(layer.weight({expert(i), i[2], k[0]}), wide);
                                    });
  return builder.map(wide, shape, [&](const Exprs& i) {
    return layer.bias ? sums(i) + layer.bias({expert(i), i[2]}) : sums(i);
  });
}

Array groupedMatmul(const Array& input, const Array& weights, const Array& experts,
                    const Array& bias, bool transposed) {
  checkRank(input, "input", 2, 2);
  checkRank(weights, "weights", 3, 3);
  checkRank(experts, "group_indices", 2, 2);
  const auto oriented = [=](const Exprs& it) {
    return transposed ? it : Exprs{it[0], it[2], it[1]};
  };
  const Shape shape = oriented(weights.shape);
  requireShape(input, "input", {experts.shape[0], shape[2]});
  if (bias) requireShape(bias, "bias", part(shape, 0, 2));
  if (shape[0].integer() == 0 && product(experts.shape).integer() != 0)
    invalidInput("weights have no group for group_indices to choose");
  const ExpertLayer layer{shape, [&](const Exprs& i) { return weights(oriented(i)); }, bias};
  return convert(applyExperts(input, experts, layer), input.type);
}

Array mixExperts(const Array& outputs, const Routing& routing) {
  return outputs.builder->reduce(outputs.type, without(outputs.shape, 1), Combiner::Sum,
                                 {outputs.shape[1]}, [&](const Exprs& i, const Exprs& slot) {
                                   return routing.shares({i[0], slot[0]}) *
                                          outputs({i[0], slot[0], i[1]});
                                 });
}

}  // namespace smalti::internal::inline ops
