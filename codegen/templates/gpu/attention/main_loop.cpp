#include "codegen/templates/gpu/attention/main_loop.h"

#include "codegen/target/mma_instruction.h"

namespace smalti::internal::codegen {

AttentionTiles pipelineOperands(Builder& b, const Problem& problem, const AttentionTiling& tiling,
                                const AttentionTask& task) {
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
  return {pipeline(operands.queries, task.firstQuery, task.i, task.d, b.newAxis(1),
                   queryStagesOf(tiling)),
          {alongKeys(operands.keys, task.d)},
          {alongKeys(operands.values, task.f)}};
}

Expr mainLoop(Builder& b, const Problem& problem, const AttentionTiling& tiling,
              const AttentionTask& task, RunningSoftmax& softmax, const AttentionTiles& tiles) {
  const Stage& stage = problem.stage;
  const auto& anchor = std::get<Attention>(stage.anchor);
  KeyTiles valueTiles = tiles.values;
  // A tf32 MMA on warpgroups needs K along the rows, so the consumer transposes the values.
  if (tiling.tensorFloatGroups) {
    valueTiles = {b.pipeline(stage.operandType, task.f, task.j, b.newAxis(task.visit.steps), 1,
                             tiles.values.tile),
                  tiles.values.tile};
  }
  const Expr &queries = tiles.queries, &keys = tiles.keys.tile, &values = valueTiles.tile;
  const auto advance = [&](const KeyTiles& it) {
    if (it.source.defined()) b.advance(it.source);
    b.advance(it.tile);
    if (it.source.defined()) b.release(it.source);
  };
  // Where Dots are asynchronous, it pays to wait for a tile of values a step before its Dot. A lone
  // warpgroup with the largest tiles would spill.
  const bool early = usesWarpgroupMma(problem.target, stage.operandType) &&
                     !valueTiles.source.defined() &&
                     (tiling.warps * tiling.consumers > 4 ||
                      tiling.keys * tiling.padded(anchor.feature) < 128 * 128);

  const Expr mixed = b.tile({task.i, task.f}, realConstant(stage.result.type(), 0));
  const Expr scores = b.tile({task.i, task.j}, mixed.type());
  const auto first = task.placeFirst(softmax);
  b.advance(queries);
  advance(tiles.keys);
  b.dot(scores, queries, keys, task.d, boolean(false));
  b.waitForDots();
  b.release(keys);
  softmax.update(scores, first);
  if (early) advance(valueTiles);

  task.forEachLaterStep(b, softmax, [&](const Expr&, const RunningSoftmax::Keys& place) {
    const Expr weights = b.keep(scores);
    advance(tiles.keys);
    if (!early) advance(valueTiles);
    b.dot(scores, queries, keys, task.d, boolean(false));  // This tile's Q K^T
    b.dot(mixed, weights, values, task.j, boolean(true));  // The previous tile's P V
    b.waitForDots(1);
    b.release(keys);
    softmax.update(scores, place);
    // The assembler would lift the wait for P V above the softmax, but not across this other wait.
    if (early) advance(valueTiles);
    b.waitForDots();
    b.release(values);
    b.assign(mixed, mixed * softmax.rescale());
  });

  b.release(queries);
  if (!early) advance(valueTiles);
  b.dot(mixed, scores, values, task.j, boolean(true));
  b.waitForDots();
  b.release(values);
  return mixed;
}

}  // namespace smalti::internal::codegen
