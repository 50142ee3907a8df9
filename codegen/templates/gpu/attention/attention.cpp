// Attention on a GPU, as FlashAttention does it. A task keeps a tile of queries and goes through
// the keys once. While its threads turn one tile of scores into weights, the MMA unit applies the
// previous tile's weights to the values. It skips the tiles that a mask empties, and evaluates the
// mask only in those that it touches.

#include <cmath>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/gpu/attention/split_loop.h"
#include "codegen/templates/gpu/common/splitting.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// With narrower heads the exponentials take as long as the MMAs, and warpgroups that take turns
/// gained nothing on an H100.
constexpr int64_t narrowestStaggered = 128;

/// The sum of weight * value over the keys, for each query.
Expr mainLoop(Builder& b, const Problem& problem, const AttentionTiling& tiling,
              const AttentionTask& task, RunningSoftmax& softmax) {
  const Stage& stage = problem.stage;
  const auto& anchor = std::get<Attention>(stage.anchor);
  const auto pipeline = [&](const Operand& operand, const Expr& firstRow, const Expr& rows,
                            const Expr& columns, const Expr& step, int stages) {
    const Expr padded = b.newAxis(tiling.padded(operand.columns[0]));
    return withOperands(
        pipelineTiles(b, stage, operand, {task.head, firstRow, 0}, rows, padded, step, stages),
        {rows, columns});
  };
  const auto alongKeys = [&](const Operand& operand, const Expr& columns) {
    const Expr step = b.newAxis(task.visit.steps);
    return pipeline(operand, task.visit.tileAt(step) * tiling.keys, task.j, columns, step,
                    tiling.stages);
  };
  const AttentionOperands operands(anchor);
  const Expr queries = pipeline(operands.queries, task.firstQuery, task.i, task.d, b.newAxis(1),
                                queryStagesOf(tiling));
  const Expr keys = alongKeys(operands.keys, task.d), fetched = alongKeys(operands.values, task.f);
  // A tf32 MMA on warpgroups needs K along the rows, so the consumer transposes the values.
  const bool transposes = tiling.tensorFloatGroups;
  const Expr values = transposes ? b.pipeline(stage.operandType, task.f, task.j,
                                              b.newAxis(task.visit.steps), 1, fetched)
                                 : fetched;
  const auto advanceValues = [&] {
    if (transposes) b.advance(fetched);
    b.advance(values);
    if (transposes) b.release(fetched);
  };
  // Where Dots are asynchronous, it pays to wait for a tile of values a step before its Dot. A lone
  // warpgroup with the largest tiles would spill.
  const bool early = usesWarpgroupMma(problem.target, stage.operandType) &&
                     (tiling.warps * tiling.consumers > 4 ||
                      tiling.keys * tiling.padded(anchor.feature) < 128 * 128);

  const Expr mixed = b.tile({task.i, task.f}, realConstant(stage.result.type(), 0));
  const Expr scores = b.tile({task.i, task.j}, mixed.type());
  const auto first = task.placeFirst(softmax);
  b.advance(queries);
  b.advance(keys);
  b.dot(scores, queries, keys, task.d, boolean(false));
  b.waitForDots();
  b.release(keys);
  softmax.update(scores, first);
  if (early) advanceValues();

  task.forEachLaterStep(b, softmax, [&](const Expr&, const RunningSoftmax::Keys& place) {
    const Expr weights = b.keep(scores);
    b.advance(keys);
    if (!early) advanceValues();
    b.dot(scores, queries, keys, task.d, boolean(false));  // This tile's Q K^T
    b.dot(mixed, weights, values, task.j, boolean(true));  // The previous tile's P V
    b.waitForDots(1);
    b.release(keys);
    softmax.update(scores, place);
    // The assembler would lift the wait for P V above the softmax, but not across this other wait.
    if (early) advanceValues();
    b.waitForDots();
    b.release(values);
    b.assign(mixed, mixed * softmax.rescale());
  });

  b.release(queries);
  if (!early) advanceValues();
  b.dot(mixed, scores, values, task.j, boolean(true));
  b.waitForDots();
  b.release(values);
  return mixed;
}

Program attention(const Problem& problem, const AttentionTiling& tiling) {
  const Stage& stage = problem.stage;
  const auto& anchor = std::get<Attention>(stage.anchor);
  const bool splits = tiling.split != Split::None, whole = sharesOf(problem) == 1;
  Builder b(stage,
            fmt::format("attention_{}x{}x{}_s{}_consumers{}{}{}{}", tiling.queries, tiling.keys,
                        AttentionTiling::multipliedDepth(anchor), tiling.stages, tiling.consumers,
                        tiling.persistent ? "_persistent" : "",
                        splits || !tiling.tensorFloatGroups ? suffixOf(tiling.split) : "_groups",
                        anchor.keys.type() == ElementType::UInt8 ? "_e4m3" : ""),
            {.warps = tiling.warps,
             .consumers = tiling.consumers,
             .persistent = tiling.persistent,
             .tensorFloatGroups = tiling.tensorFloatGroups,
             .staggered = usesWarpgroupMma(problem.target, stage.operandType) && tiling.warps > 4 &&
                          tiling.padded(anchor.feature) >= narrowestStaggered,
             .split = tiling.split});
  const AttentionTask task(b, problem, tiling);
  RunningSoftmax softmax(b, problem, task.head, task.row, task.i);
  const Expr mixed = (splits ? splitLoop : mainLoop)(b, problem, tiling, task, softmax);
  const Expr spoilt = b.keep(splits ? !(apply(Op::Abs, {mixed}) < INFINITY) : boolean(false));

  // What is stored: the results, or a share's sums.
  const softmax::Sums names = softmax::sumsOfShare(mixed.type());
  const Exprs variables =
      whole ? Exprs{stage.result} : Exprs{names.mixed, names.largest, names.total};
  const auto ofShare = [&](const softmax::Sums& sums) {
    // A share past the last key has weighted another's values by zero, which infinities survive.
    return Exprs{where(task.visit.firstKey < anchor.key.extent(), sums.mixed, 0), sums.largest,
                 sums.total};
  };
  Exprs values =
      whole ? Exprs{softmax.finish(mixed, task.f)} : ofShare(softmax.finishShare(mixed, task.f));
  if (splits) {
    // All the threads of a row must agree on its sums.
    const Expr spoiltRow =
        b.reduce(Combiner::Maximum, cast(spoilt, ElementType::Int32), {task.f}) > 0;
    for (Expr& value : values) value = b.keep(value);
    b.when(spoiltRow, [&] {
      const softmax::Sums sums = attendByMultiplyAdds(b, problem, task);
      const Exprs repaired =
          whole ? Exprs{sums.mixed * task.row(softmax::finalFactorOf(anchor, sums.total))}
                : ofShare(sums);
      for (size_t n = 0; n < values.size(); ++n)
        b.assign(values[n], where(spoiltRow, repaired[n], values[n]));
    });
  }

  Point point = task.row.within(softmax::shareAxesOf(stage), task.share);
  for (size_t n = 0; n < values.size(); ++n) point = point.with(variables[n], values[n]);
  for (const Output& output : stage.outputs) {
    const bool isOfRow = output.value == names.largest || output.value == names.total;
    storeOutput(b, output, isOfRow ? point : point.at({anchor.feature}, task.f));
  }
  return b.finish(problem.sizes);
}

}  // namespace

Candidates attentionCandidates(const Problem& problem) {
  const auto candidatesOf = [](const Problem& it, Split split) {
    return fastestOf(it, attentionTilingsOf(it, split),
                     [=](const AttentionTiling& tiling) { return attention(it, tiling); });
  };
  Candidates plain = candidatesOf(problem, Split::None);
  const auto allowed = forSplitProducts(problem);
  const Expr& depth = std::get<Attention>(problem.stage.anchor).depth.extent();
  if (!allowed || splitFor(depth) == Split::None) return plain;
  // However many keys there are, a few often have most of the weight.
  return fastestOfBoth(problem.target, std::move(plain), candidatesOf(*allowed, Split::BFloat));
}

}  // namespace smalti::internal::codegen
