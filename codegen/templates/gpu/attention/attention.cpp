// Attention on a GPU, as FlashAttention does it. A task keeps a tile of queries and goes through
// the keys once. While its threads turn one tile of scores into weights, the MMA unit applies the
// previous tile's weights to the values.

#include "codegen/templates/gpu/attention/running_softmax.h"
#include "codegen/templates/gpu/attention/tiling.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// The tile axes of queries, keys, the width of those, and the width of values; and the pipelines.
struct Tiles {
  Expr i, j, d, f;
  Expr queries, keys, values;
};

/// The sum of weight * value over `length` keys, for each query.
Expr mainLoop(Builder& b, const Tiles& t, RunningSoftmax& softmax, ElementType type,
              const Expr& length, bool onePass) {
  const Expr& width = t.j.extent();
  const Expr mixed = b.tile({t.i, t.f}, realConstant(type, 0));
  const Expr scores = b.tile({t.i, t.j}, type);

  const auto first = softmax.place(t.j, t.j < length);
  b.advance(t.queries);
  b.advance(t.keys);
  b.dot(scores, t.queries, t.keys, t.d, boolean(false));
  b.waitForDots();
  b.release(t.keys);
  softmax.update(scores, first);

  const auto attend = [&](const Expr& tile, const Expr& inside) {
    const auto keys = softmax.place(tile * width + t.j, inside);
    const Expr weights = b.keep(scores);
    b.advance(t.keys);
    b.advance(t.values);
    b.dot(scores, t.queries, t.keys, t.d, boolean(false));  // This tile's Q K^T
    b.dot(mixed, weights, t.values, t.j, boolean(true));    // The previous tile's P V
    b.waitForDots(1);
    b.release(t.keys);
    softmax.update(scores, keys);
    b.waitForDots();
    b.release(t.values);
    b.assign(mixed, mixed * softmax.rescale());
  };
  if (!onePass) {
    const Expr whole = length / width, rest = length % width;
    b.loop(whole - 1, [&](const Expr& before) { attend(before + 1, boolean(true)); });
    b.when((whole > 0) & (rest > 0), [&] { attend(whole, t.j < rest); });
  }

  b.release(t.queries);
  b.advance(t.values);
  b.dot(mixed, scores, t.values, t.j, boolean(true));
  b.waitForDots();
  b.release(t.values);
  return mixed;
}

Program attention(const Problem& problem, const AttentionTiling& tiling) {
  const Stage& stage = problem.stage;
  const auto& anchor = std::get<Attention>(stage.anchor);
  Builder b(
      stage,
      fmt::format("attention_{}x{}_s{}_consumers{}{}", tiling.queries, tiling.keys, tiling.stages,
                  tiling.consumers, tiling.persistent ? "_persistent" : ""),
      {.warps = tiling.warps, .consumers = tiling.consumers, .persistent = tiling.persistent});
  const Exprs task =
      b.tasks({countOf(anchor.batch), ceilDivide(anchor.query.extent(), tiling.queries)});
  const auto [i, j] = b.arange(tiling.queries, tiling.keys);
  Tiles t{i, j, b.newAxis(paddedExtent(anchor.depth)), b.arange(paddedExtent(anchor.feature))};
  const Expr firstQuery = task[1] * tiling.queries;
  const Point head = Point().within(anchor.batch, task[0]);
  const Point row = head.at({anchor.query}, firstQuery + i);

  const Expr& length = anchor.key.extent();
  const bool onePass = mostOf(length, problem.sizes) <= tiling.keys;
  const auto alongKeys = [&](const Operand& operand, const Expr& columns) {
    const Expr step = b.newAxis(onePass ? 1 : ceilDivide(length, tiling.keys));
    return pipelineTiles(b, stage, operand, {head, step * tiling.keys, 0}, t.j, columns, step,
                         tiling.stages);
  };
  const AttentionOperands operands(anchor);
  t.queries = pipelineTiles(b, stage, operands.queries, {head, firstQuery, 0}, i, t.d, b.newAxis(1),
                            queryStagesOf(tiling));
  t.keys = alongKeys(operands.keys, t.d);
  t.values = alongKeys(operands.values, t.f);

  RunningSoftmax softmax(b, problem, head, row, i);
  const Expr mixed = mainLoop(b, t, softmax, stage.result.type(), length, onePass);
  const Point point = row.at({anchor.feature}, t.f).with(stage.result, softmax.finish(mixed, t.f));
  for (const Output& output : stage.outputs) storeOutput(b, output, point);
  return b.finish(problem.sizes);
}

}  // namespace

Candidates attentionCandidates(const Problem& problem) {
  return fastestOf(problem, attentionTilingsOf(problem),
                   [=](const AttentionTiling& tiling) { return attention(problem, tiling); });
}

}  // namespace smalti::internal::codegen
