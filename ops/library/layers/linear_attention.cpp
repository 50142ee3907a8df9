// One token of LinearAttention. With the state S, and leaving out what the rule lacks:
//
//   S = exp(decay) * S
//   S = S + key x (rate * (value - key . S))
//   result = scale * query . S

#include "ops/library/common/scalar_functions.h"
#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {

using enum ElementType;

Arrays startLinearAttention(const LinearAttention& layer, const Array& past) {
  GraphBuilder& builder = *layer.queries.builder;
  if (layer.keyHeads < 1 || layer.queryHeads < 1 || layer.queryHeads > INT32_MAX ||
      layer.queryHeads % layer.keyHeads != 0)
    invalidInput("q_num_heads is {} and kv_num_heads is {}", layer.queryHeads, layer.keyHeads);
  checkRank(layer.queries, "query", 3, 3);
  checkRank(layer.values, "value", 3, 3);
  const Expr heads = layer.keyHeads, depth = layer.queries.shape[2] / layer.queryHeads,
             width = layer.values.shape[2] / heads;
  const auto requireFeatures = [&](const Array& operand, std::string_view role, const Expr& all,
                                   const Expr& shared = {}) {
    const bool shares = shared.defined() && operand.rank() == 3 && operand.shape[2] == shared;
    requireShape(operand, role, replaced(layer.queries.shape, 2, shares ? shared : all));
  };
  requireFeatures(layer.queries, "query", depth * layer.queryHeads);
  requireFeatures(layer.keys, "key", heads * depth);
  requireFeatures(layer.values, "value", heads * width);
  if (layer.decays) requireFeatures(layer.decays, "decay", heads * depth, heads);
  if (layer.rates) requireFeatures(layer.rates, "beta", heads, 1);

  const Shape shape{layer.queries.shape[0], heads, depth, width};
  if (past) requireShape(past, "past_state", shape);
  return {past ? convert(past, Float32)
               : builder.map(Float32, shape, [](const Exprs&) { return Expr(0.0); }),
          builder.map(layer.queries.type, {shape[0], 0, width * layer.queryHeads}, {})};
}

Arrays stepLinearAttention(const LinearAttention& layer, const Array& state,
                           const Array& position) {
  GraphBuilder& builder = *state.builder;
  const Expr &batch = state.shape[0], &depth = state.shape[2], &width = state.shape[3];
  // As [batch, head, feature]. One value may stand for all the features, or all the heads.
  const auto token = [&](const Array& operand, int64_t heads) {
    if (operand.shape[2] == 1) heads = 1;
    return reshape(gather(operand, position, 1), {batch, heads, operand.shape[2] / heads});
  };
  const auto times = [&](const Array& vectors, const Array& matrices) {
    const Expr group = vectors.shape[1] / layer.keyHeads;
    return builder.reduce(Float32, {batch, vectors.shape[1], width}, Combiner::Sum, {depth},
                          [&](const Exprs& i, const Exprs& k) {
                            return vectors({i[0], i[1], k[0]}) *
                                   matrices({i[0], i[1] / group, k[0], i[2]});
                          });
  };
  Array kept = state;
  if (layer.decays) {
    kept = elementwise({state, unsqueeze(token(layer.decays, layer.keyHeads), {3})},
                       [](const Exprs& x) { return x[0] * exp(x[1]); });
  }
  const Array key = token(layer.keys, layer.keyHeads);
  Array written = token(layer.values, layer.keyHeads);
  if (layer.rates) {
    written = elementwise({times(key, kept), written, token(layer.rates, layer.keyHeads)},
                          [](const Exprs& x) { return x[2] * (x[1] - x[0]); });
  }
  const Array next = elementwise({kept, unsqueeze(key, {3}), unsqueeze(written, {2})},
                                 [](const Exprs& x) { return x[0] + x[1] * x[2]; });
  const Array read = times(token(layer.queries, layer.queryHeads), next);
  const Expr scale =
      layer.scale ? realConstant(Float32, *layer.scale) : 1.0 / sqrt(cast(depth, Float32));
  const Array result =
      builder.map(layer.queries.type, read.shape, [&](const Exprs& i) { return read(i) * scale; });
  return {next, reshape(result, {batch, width * layer.queryHeads})};
}

}  // namespace smalti::internal::inline ops
