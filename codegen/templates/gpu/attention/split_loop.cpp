#include "codegen/templates/gpu/attention/split_loop.h"

#include <algorithm>
#include <cmath>

#include "codegen/templates/gpu/common/splitting.h"

namespace smalti::internal::codegen {

Expr splitLoop(Builder& b, const Problem& problem, const AttentionTiling& tiling,
               const AttentionTask& task, RunningSoftmax& softmax) {
  const Visit& visit = task.visit;
  const Split split = tiling.split;
  const AttentionOperands operands(std::get<Attention>(problem.stage.anchor));
  const auto tilesOf = [&](const Operand& operand, const Expr& firstRow, const Expr& rows,
                           const Expr& step, int depth) {
    return PieceTiles(b, problem.stage, split, operand, {task.head, firstRow, 0}, rows,
                      b.newAxis(tiling.padded(operand.columns[0])), step, depth, 1);
  };
  const auto alongKeys = [&](const Operand& operand) {
    const Expr step = b.newAxis(visit.steps);
    return tilesOf(operand, visit.tileAt(step) * tiling.keys, task.j, step, tiling.stages);
  };
  const auto over = [](const PieceTiles& tiles, const Expr& columns) {
    return mapped(tiles.pieces(),
                  [&](const Expr& it) { return withOperands(it, {it.operand(0), columns}); });
  };
  const PieceTiles queries = tilesOf(operands.queries, task.firstQuery, task.i, b.newAxis(1), 0);
  const PieceTiles keys = alongKeys(operands.keys), values = alongKeys(operands.values);

  const Expr zero = zeroOf(ElementType::Float32);
  const Expr mixed = b.tile({task.i, task.f}, zero);
  const Expr scores = b.tile({task.i, task.j}, zero.type());
  const Expr sums = b.tile({task.i, task.f}, zero.type());
  // NaN for a row with a product that is not finite, of which its score may show nothing.
  const Expr spoilt = b.tile({task.i}, zero);
  const double inverse = formatOf(split).inverseScale();

  // The tensor cores' truncation of a longer sum would show, so a wider head is taken in parts.
  constexpr int64_t longestSum = 64;
  struct Part {
    Expr products, k, depth;
  };
  std::vector<Part> parts;
  Expr products;
  for (int64_t first = 0; first < lengthOf(task.d); first += longestSum) {
    const Expr k = b.arange(std::min(lengthOf(task.d) - first, longestSum));
    parts.push_back({first == 0 ? scores : b.tile(scores.operands(), zero.type()), k, first + k});
    products = first == 0 ? scores : products + parts.back().products;
  }

  const auto attend = [&](const Expr& step, const RunningSoftmax::Keys& place) {
    for (const auto& [tile, k, depth] : parts)
      dotPieces(b, split, tile, over(queries, depth), over(keys, depth), k);
    values.advance(b);
    b.waitForDots();
    b.assign(scores, products * inverse);
    // An unused key of a KV cache may hold anything.
    const Expr read = where(softmax.readsProducts(place), scores, zero);
    b.assign(spoilt, multiplyAdd(b.reduce(Combiner::Sum, read, {task.j}), zero, spoilt));
    softmax.update(scores, place);
    dotPieces(b, split, sums, keepPieces(b, split, scores), over(values, task.f), task.j);
    b.when(step + 1 < visit.steps, [&] { keys.advance(b); });
    b.waitForDots();
    b.assign(mixed, step == 0 ? sums : multiplyAdd(mixed, softmax.rescale(), sums));
  };
  queries.advance(b);
  keys.advance(b);
  attend(0, task.placeFirst(softmax));
  task.forEachLaterStep(b, softmax, attend);
  b.assign(mixed, multiplyAdd(mixed, inverse, spoilt));
  return mixed;
}

softmax::Sums attendByMultiplyAdds(Builder& b, const Problem& problem, const AttentionTask& task) {
  const auto& anchor = std::get<Attention>(problem.stage.anchor);
  const Expr zero = zeroOf(ElementType::Float32);
  softmax::Sums sums{b.tile({task.i}, zero - INFINITY), b.tile({task.i}, zero),
                     b.tile({task.i, task.f}, zero)};
  const Expr &length = anchor.key.extent(), &first = task.visit.firstKey, &end = task.visit.endKey;
  b.loop(end.defined() ? maximum(minimum(end, length) - first, 0) : length, [&](const Expr& next) {
    const Point point = task.row.with(anchor.key, first + next);
    const Expr product = b.tile({task.i}, zero);
    b.loop(anchor.depth.extent(), [&](const Expr& depth) {
      const Point term = point.with(anchor.depth, depth);
      b.assign(product, multiplyAdd(term(anchor.queries), term(anchor.keys), product));
    });
    const Expr score = b.tile({task.i}, point.with(anchor.product, product)(anchor.score));
    const Expr weight = b.keep(softmax::weightOf(score, score));
    const Expr value =
        task.head.with(anchor.key, first + next).at({anchor.feature}, task.f).orZero(anchor.values);
    const softmax::Sums all =
        softmax::merge(anchor, {sums, {score, weight, value * softmax::unitOf(weight)}});
    b.assign(sums.mixed, all.mixed);
    b.assign(sums.total, all.total);
    b.assign(sums.largest, all.largest);
  });
  return sums;
}

}  // namespace smalti::internal::codegen
