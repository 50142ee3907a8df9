// Attention on a GPU, as FlashAttention does it. A task keeps a tile of queries and goes through
// the keys once. While its threads turn one tile of scores into weights, the MMA unit applies the
// previous tile's weights to the values. It skips the tiles that a mask empties, and evaluates the
// mask only in those that it touches.

#include <algorithm>
#include "codegen/target/mma_instruction.h"
#include "codegen/templates/common/online_softmax.h"
#include "codegen/templates/gpu/attention/running_softmax.h"
#include "codegen/templates/gpu/attention/tiling.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// With narrower heads the exponentials take as long as the MMAs, and warpgroups that take turns
/// gained nothing on an H100.
constexpr int64_t narrowestStaggered = 128;

/// The tile axes of queries, keys, the width of those, and the width of values; and the pipelines.
struct Tiles {
  Expr i, j, d, f;
  Expr queries, keys, values;
};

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

Visit visitOf(Builder& b, const Problem& problem, const AttentionTiling& tiling, const Point& head,
              const Expr& firstQuery, const Expr& share) {
  const auto& anchor = std::get<Attention>(problem.stage.anchor);
  const Expr& length = anchor.key.extent();
  const int64_t shares = sharesOf(problem);
  if (shares == 1 && mostOf(length, problem.sizes) <= tiling.keys) return {0, 1, 0, 1};
  const Expr tiles = maximum(ceilDivide(length, tiling.keys), 1);
  if (shares == 1 && !skipsKeys(problem))
    return {0, tiles, isTrue(equal(length % tiling.keys, 0)) ? 0 : 1, tiles};

  const auto word = [](const Expr& index) { return cast(index, ElementType::Int32); };
  KeyRanges keys = skipsKeys(problem)
                       ? softmax::rangesOfTile(anchor, head, firstQuery, tiling.queries)
                       : KeyRanges{word(0), word(length), word(0), word(0)};
  Visit visit;
  if (shares > 1) {
    const Expr each = ceilDivide(tiles, shares) * tiling.keys;
    visit.firstKey = share * each;
    visit.endKey = visit.firstKey + each;
    keys.first = maximum(keys.first, word(visit.firstKey));
    keys.end = minimum(keys.end, word(visit.endKey));
  }
  const auto down = [&](const Expr& key) { return key / tiling.keys; };
  const auto up = [&](const Expr& key) { return (key + (tiling.keys - 1)) / tiling.keys; };
  const Expr last = maximum(up(keys.end), 1) - 1, first = minimum(down(keys.first), last);
  const Expr plainEnd = minimum(maximum(down(keys.plainEnd), first), last);
  const Expr plainFirst = minimum(maximum(up(keys.plainFirst), first), plainEnd);
  const auto tilesOf = [&](const Expr& count) { return b.perTask(count, tiles - 1); };
  visit.first = tilesOf(first);
  visit.steps = tilesOf(last - first) + 1;
  visit.trailing = skipsKeys(problem) ? tilesOf(last - plainEnd) + 1 : 1;
  visit.masked =
      skipsKeys(problem) ? tilesOf(last - plainEnd + (plainFirst - first)) + 1 : visit.steps;
  return visit;
}

/// The sum of weight * value over `length` keys, for each query. `early` says to wait for a tile
/// of values a step before its Dot, which pays where Dots are asynchronous.
Expr mainLoop(Builder& b, const Tiles& t, RunningSoftmax& softmax, ElementType type,
              const Expr& length, const Visit& visit, bool early) {
  const Expr& width = t.j.extent();
  const Expr mixed = b.tile({t.i, t.f}, realConstant(type, 0));
  const Expr scores = b.tile({t.i, t.j}, type);

  const Expr firstKey = visit.tileAt(0) * width + t.j;
  Expr inside = isTrue(equal(length % width, 0) & (length > 0)) ? boolean(true) : firstKey < length;
  if (visit.endKey.defined())
    inside = inside & (firstKey >= visit.firstKey) & (firstKey < visit.endKey);
  const auto first = softmax.place(firstKey, inside);
  b.advance(t.queries);
  b.advance(t.keys);
  b.dot(scores, t.queries, t.keys, t.d, boolean(false));
  b.waitForDots();
  b.release(t.keys);
  softmax.update(scores, first);
  if (early) b.advance(t.values);

  const auto attend = [&](const RunningSoftmax::Keys& keys) {
    const Expr weights = b.keep(scores);
    b.advance(t.keys);
    if (!early) b.advance(t.values);
    b.dot(scores, t.queries, t.keys, t.d, boolean(false));  // This tile's Q K^T
    b.dot(mixed, weights, t.values, t.j, boolean(true));    // The previous tile's P V
    b.waitForDots(1);
    b.release(t.keys);
    softmax.update(scores, keys);
    // The assembler would lift the wait for P V above the softmax, but not across this other wait.
    if (early) b.advance(t.values);
    b.waitForDots();
    b.release(t.values);
    b.assign(mixed, mixed * softmax.rescale());
  };
  b.loop(visit.masked - 1, [&](const Expr& before) {
    attend(softmax.place(visit.tileAt(before + 1) * width + t.j, boolean(true)));
  });
  b.loop(visit.steps - visit.masked, [&](const Expr&) { attend(softmax.placePlain()); });

  b.release(t.queries);
  if (!early) b.advance(t.values);
  b.dot(mixed, scores, t.values, t.j, boolean(true));
  b.waitForDots();
  b.release(t.values);
  return mixed;
}

/// A task's head, its tile of queries and its share of the keys. Under a causal mask later queries
/// take longer, so they start first, in all of a set of heads whose keys and values the L2 cache
/// holds.
std::array<Expr, 3> declareTasks(Builder& b, const Problem& problem,
                                 const AttentionTiling& tiling) {
  const auto& anchor = std::get<Attention>(problem.stage.anchor);
  const Expr heads = countOf(anchor.batch),
             tiles = ceilDivide(anchor.query.extent(), tiling.queries);
  if (!hasUnevenTasks(problem)) {
    const Exprs task = b.tasks({heads, sharesOf(problem), tiles});
    return {task[0], task[2], task[1]};
  }
  const int64_t bytes = sizeOf({anchor.key}, problem.sizes) *
                        (lengthOf(anchor.depth) + lengthOf(anchor.feature)) *
                        bytesOf(problem.stage.operandType);
  int64_t together = std::clamp<int64_t>(cachedBytes / bytes, 1, 1024);
  while (knownMultiple(heads) % together != 0) --together;
  const Exprs task = b.tasks({heads / together, tiles, together, sharesOf(problem)});
  return {task[0] * together + task[2], tiles - 1 - task[1], task[3]};
}

Program attention(const Problem& problem, const AttentionTiling& tiling) {
  const Stage& stage = problem.stage;
  const auto& anchor = std::get<Attention>(stage.anchor);
  const bool overlaps = usesWarpgroupMma(problem.target, stage.operandType);
  Builder b(stage,
            fmt::format("attention_{}x{}x{}_s{}_consumers{}{}", tiling.queries, tiling.keys,
                        tiling.padded(anchor.depth), tiling.stages, tiling.consumers,
                        tiling.persistent ? "_persistent" : ""),
            {.warps = tiling.warps,
             .consumers = tiling.consumers,
             .persistent = tiling.persistent,
             .staggered = overlaps && tiling.warps > 4 &&
                          tiling.padded(anchor.feature) >= narrowestStaggered});
  const auto task = declareTasks(b, problem, tiling);
  const auto [i, j] = b.arange(tiling.queries, tiling.keys);
  Tiles t{i, j, b.newAxis(tiling.padded(anchor.depth)), b.arange(tiling.padded(anchor.feature))};
  const Expr firstQuery = task[1] * tiling.queries;
  const Point head = Point().within(anchor.batch, task[0]);
  const Point row = head.at({anchor.query}, firstQuery + i);

  const Visit visit = visitOf(b, problem, tiling, head, firstQuery, task[2]);
  const auto alongKeys = [&](const Operand& operand, const Expr& columns) {
    const Expr step = b.newAxis(visit.steps);
    return pipelineTiles(b, stage, operand, {head, visit.tileAt(step) * tiling.keys, 0}, t.j,
                         columns, step, tiling.stages);
  };
  const AttentionOperands operands(anchor);
  t.queries = pipelineTiles(b, stage, operands.queries, {head, firstQuery, 0}, i, t.d, b.newAxis(1),
                            queryStagesOf(tiling));
  t.keys = alongKeys(operands.keys, t.d);
  t.values = alongKeys(operands.values, t.f);

  // A lone warpgroup with the largest tiles would spill.
  const bool early = overlaps && (tiling.warps * tiling.consumers > 4 ||
                                  tiling.keys * tiling.padded(anchor.feature) < 128 * 128);
  RunningSoftmax softmax(b, problem, head, row, i);
  const Expr mixed =
      mainLoop(b, t, softmax, stage.result.type(), anchor.key.extent(), visit, early);
  Point point = row.within(softmax::shareAxesOf(stage), task[2]);
  const softmax::Sums names = softmax::sumsOfShare(mixed.type());
  if (sharesOf(problem) == 1) {
    point = point.with(stage.result, softmax.finish(mixed, t.f));
  } else {
    const softmax::Sums sums = softmax.finishShare(mixed, t.f);
    // A share past the last key has weighted another's values by zero, which infinities survive.
    const Expr own = where(visit.firstKey < anchor.key.extent(), sums.mixed, 0);
    point = point.with(names.largest, sums.largest)
                .with(names.total, sums.total)
                .with(names.mixed, own);
  }
  for (const Output& output : stage.outputs) {
    const bool isOfRow = output.value == names.largest || output.value == names.total;
    storeOutput(b, output, isOfRow ? point : point.at({anchor.feature}, t.f));
  }
  return b.finish(problem.sizes);
}

}  // namespace

Candidates attentionCandidates(const Problem& problem) {
  return fastestOf(problem, attentionTilingsOf(problem),
                   [=](const AttentionTiling& tiling) { return attention(problem, tiling); });
}

}  // namespace smalti::internal::codegen
