// Scaled dot-product attention as a product, a softmax and a product. The pass that recognises
// attention by its structure makes one primitive of it, as it does for any exporter's spelling.

#include <limits>

#include "ops/library/common/scalar_functions.h"
#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {
namespace {

constexpr double masked = -std::numeric_limits<double>::infinity();

/// As [batch, head, position, feature].
Array byHead(const Array& input, std::string_view role, int64_t heads, int rank) {
  checkRank(input, role, rank, rank);
  if (rank == 3 && heads < 1)
    invalidInput("{} {} needs a number of heads", role, toString(input.shape));
  return splitHeads(input, heads);
}

/// What a mask adds to a score. One that is shorter than the keys hides the rest.
Expr biasOf(const Array& mask, ElementType type, const Shape& shape, const Exprs& i) {
  checkRank(mask, "the mask", 1, 4);
  const Expr& covered = mask.shape.back();
  requireBroadcast(mask, "the mask", replaced(shape, 3, covered));
  mask.builder->require(covered <= shape[3], "the mask {} is longer than the scores {}",
                        toString(mask.shape), toString(shape));
  const Expr isCovered = i[3] < covered;
  const Expr element = guard(broadcastAt(mask, i), isCovered);
  if (mask.type == ElementType::Bool)
    return where(isCovered & element, realConstant(type, 0), masked);
  return where(isCovered, cast(element, type), masked);
}

/// For each query, whether `bias` hides every key. It has size one where the bias does not vary.
Array hiddenRows(GraphBuilder& builder, const Shape& scores, const Expr& bias) {
  const Exprs axes = axesOf(scores);
  Shape shape = part(scores, 0, 3);
  for (int k = 0; k < 3; ++k) {
    if (!contains(bias, axes[k])) shape[k] = 1;
  }
  return builder.reduce(ElementType::Bool, shape, Combiner::Minimum, {scores[3]},
                        [&](const Exprs&, const Exprs&) { return equal(bias, masked); });
}

/// Whether the query at i[2] may see the key at i[3].
Expr isVisible(const Exprs& i, const Expr& queryCount, const AttentionOptions& options) {
  const auto integer = [](const Expr& index) { return cast(index, ElementType::Int64); };
  Expr visible = boolean(true);
  Expr distance = integer(i[2] - i[3] + (options.pastKeys ? options.pastKeys.shape[2] : 0));
  if (options.keyLengths) {
    const Expr length = options.keyLengths({i[0]});
    visible = integer(i[3]) < length;
    distance = integer(i[2] - i[3] - queryCount) + length;
  }
  if (options.causal) visible = visible & (distance >= 0);
  if (options.leftWindow >= 0) visible = visible & (distance <= options.leftWindow);
  if (options.rightWindow >= 0) visible = visible & (distance >= -options.rightWindow);
  return visible;
}

void checkOptions(const AttentionOptions& options) {
  if (bool(options.pastKeys) != bool(options.pastValues))
    invalidInput("past keys and past values go together");
  if (options.pastKeys && options.keyLengths) invalidInput("past keys exclude nonpad_kv_seqlen");
  if (options.exposedStage < 0 || options.exposedStage > 3)
    invalidInput("the output mode is {}", options.exposedStage);
  if (std::min(options.leftWindow, options.rightWindow) < -1)
    invalidInput("a window size is below -1");
}

}  // namespace

Array splitHeads(const Array& input, const Expr& heads) {
  if (input.rank() == 5) unsupported("packed operands of rank 5 are not supported");
  checkRank(input, "an operand", 3, 4);
  if (input.rank() == 4) return input;
  return transpose(reshape(input, {input.shape[0], input.shape[1], heads, input.shape[2] / heads}),
                   {0, 2, 1, 3});
}

Array mergeHeads(const Array& input) {
  return reshape(transpose(input, {0, 2, 1, 3}),
                 {input.shape[0], input.shape[2], input.shape[1] * input.shape[3]});
}

Array rotated(const Array& input, const GraphBuilder::MapBody& position, const Array& cosines,
              const Array& sines, const Expr& pairs, bool interleaved) {
  checkRank(cosines, "cos_cache", 2, 2);
  requireShape(sines, "sin_cache", cosines.shape);
  if (product(input.shape) == 0) return input;
  input.builder->require((pairs > 0) & (pairs <= cosines.shape[1]) & (pairs * 2 <= input.shape[3]) &
                             (cosines.shape[0] > 0),
                         "cos_cache {} does not fit heads {}", toString(cosines.shape),
                         toString(input.shape));
  return input.builder->map(input.type, input.shape, [&](const Exprs& i) {
    const Expr pair = interleaved ? i[3] / 2 : i[3] % pairs,
               side = interleaved ? i[3] % 2 : i[3] / pairs;
    const Expr partner =
        input(replaced(i, 3, interleaved ? pair * 2 + 1 - side : pair + (1 - side) * pairs));
    const Exprs angle{checkedIndex(position(i), cosines.shape[0]), pair};
    const Expr turned =
        input(i) * cosines(angle) + where(side < 1, -partner, partner) * sines(angle);
    return guardedWhere(i[3] < pairs * 2, turned, input(i));
  });
}

Array repeatHeads(const Array& input, const Expr& heads) {
  if (input.shape[1] == heads) return input;
  input.builder->require((input.shape[1] > 0) & equal(heads % input.shape[1], 0),
                         "the heads of {} do not divide {} query heads", toString(input.shape),
                         toString(heads));
  return input.builder->map(input.type, replaced(input.shape, 1, heads), [&](const Exprs& i) {
    return input(replaced(i, 1, i[1] / (heads / input.shape[1])));
  });
}

Array scaledScores(const Array& q, const Array& k, const Array& v, std::optional<double> scale) {
  requireShape(k, "K", {q.shape[0], k.shape[1], k.shape[2], q.shape[3]});
  requireShape(v, "V", replaced(k.shape, 3, v.shape[3]));
  const ElementType wide = computeType(q.type);
  const Array products = matmul(q, transpose(repeatHeads(k, q.shape[1]), {0, 1, 3, 2}), wide);
  const Expr factor = scale ? realConstant(wide, *scale) : 1.0 / sqrt(cast(q.shape[3], wide));
  return elementwise({products}, [&](const Exprs& x) { return x[0] * factor; });
}

Arrays attention(const Array& queries, const Array& keys, const Array& values,
                 const AttentionOptions& options) {
  GraphBuilder& builder = *queries.builder;
  checkRank(queries, "Q", 3, 4);
  checkOptions(options);
  const Array q = byHead(queries, "Q", options.queryHeads, queries.rank());
  Array k = byHead(keys, "K", options.keyHeads, queries.rank());
  Array v = byHead(values, "V", options.keyHeads, queries.rank());
  if (options.pastKeys) {
    checkRank(options.pastKeys, "past_key", 4, 4);
    k = concat({options.pastKeys, k}, 2);
    v = concat({options.pastValues, v}, 2);
  }
  const Array& sinks = options.sinks;
  if (sinks) requireShape(sinks, "head_sink", {q.shape[1]});
  const auto withSink = [&](const Array& it) {
    return sinks ? pad(it, {0, 1}, {2}, PadMode::Constant, {}) : it;
  };
  const Array allValues = withSink(v);
  const Array scaled = scaledScores(q, withSink(k), allValues, options.scale);
  if (options.keyLengths) requireShape(options.keyLengths, "nonpad_kv_seqlen", {q.shape[0]});

  const ElementType wide = computeType(q.type);
  const Array capped = options.softcap <= 0 ? scaled : elementwise({scaled}, [&](const Exprs& x) {
    return tanh(x[0] / options.softcap) * options.softcap;
  });
  const Exprs axes = axesOf(capped.shape);
  const Expr isKey = axes[3] < k.shape[2];
  Expr bias =
      where(isVisible(axes, q.shape[2], options),
            options.mask ? biasOf(options.mask, wide, capped.shape, axes) : realConstant(wide, 0),
            masked);
  if (sinks) bias = where(isKey, bias, cast(sinks({axes[1]}), wide));
  const Array scores = builder.map(wide, capped.shape, [&](const Exprs& i) {
    // The unused part of a cache may hold anything.
    if (options.skipsHiddenKeys) return where(equal(bias, masked), masked, capped(i) + bias);
    if (!options.keyLengths) return capped(i) + bias;
    const Expr isUsed = cast(i[3], ElementType::Int64) < options.keyLengths({i[0]});
    return where(isUsed | !isKey, capped(i) + bias, masked);
  });
  const Array shares =
      softmax(options.softmaxInFloat64 ? convert(scores, ElementType::Float64) : scores, -1);
  const bool mayHideRows =
      !sinks && (options.mask || options.keyLengths || options.leftWindow >= 0);
  const Array hidden = mayHideRows ? hiddenRows(builder, scores.shape, bias) : Array();
  const Array weights = builder.map(v.type, shares.shape, [&](const Exprs& i) {
    return hidden ? where(broadcastAt(hidden, part(i, 0, 3)), 0.0, shares(i)) : shares(i);
  });
  Array result = matmul(weights, repeatHeads(allValues, q.shape[1]), q.type);
  if (queries.rank() == 3) result = mergeHeads(result);
  const Array stages[] = {scaled, capped, scores, weights};
  return {result, k, v, convert(stages[options.exposedStage], q.type)};
}

}  // namespace smalti::internal::inline ops
