#include "codegen/templates/gpu/attention/task.h"

#include <algorithm>

namespace smalti::internal::codegen {
namespace {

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

}  // namespace

AttentionTask::AttentionTask(Builder& b, const Attention& anchor, const AttentionTiling& tiling) {
  const auto scores = b.arange(tiling.queries, tiling.keys);
  i = scores[0];
  j = scores[1];
  d = b.arange(AttentionTiling::multipliedDepth(anchor));
  f = b.arange(tiling.multipliedFeatures(anchor));
  firstQuery = share = 0;
  row = head.at({anchor.query}, i);
}

AttentionTask::AttentionTask(Builder& b, const Problem& problem, const AttentionTiling& tiling)
    : AttentionTask(b, std::get<Attention>(problem.stage.anchor), tiling) {
  const auto& anchor = std::get<Attention>(problem.stage.anchor);
  const auto task = declareTasks(b, problem, tiling);
  firstQuery = task[1] * tiling.queries;
  share = task[2];
  head = Point().within(anchor.batch, task[0]);
  row = head.at({anchor.query}, firstQuery + i);
  visit = visitOf(b, problem, tiling, head, firstQuery, share);

  const Expr& length = anchor.key.extent();
  firstKeys = visit.tileAt(0) * tiling.keys + j;
  firstExist =
      isTrue(equal(length % tiling.keys, 0) & (length > 0)) ? boolean(true) : firstKeys < length;
  if (!visit.endKey.defined()) return;
  firstExist = firstExist & (firstKeys >= visit.firstKey) & (firstKeys < visit.endKey);
  hasKeys = visit.firstKey < length;
}

Exprs AttentionTask::finish(RunningSoftmax& softmax, const Expr& mixed) const {
  return hasKeys.defined() ? resultsOf(softmax.finishShare(mixed, f))
                           : Exprs{softmax.finish(mixed, f)};
}

Exprs AttentionTask::resultsOf(const softmax::Sums& share) const {
  // A share without keys has weighted another's values by zero, which infinities survive.
  return {where(hasKeys, share.mixed, 0), share.largest, share.total};
}

void AttentionTask::store(Builder& b, const Stage& stage, Point rows, const Exprs& results) const {
  const softmax::Sums names = softmax::sumsOfShare(stage.result.type());
  const Exprs variables =
      hasKeys.defined() ? Exprs{names.mixed, names.largest, names.total} : Exprs{stage.result};
  for (size_t n = 0; n < results.size(); ++n) rows = rows.with(variables[n], results[n]);
  const Point elements = rows.at({std::get<Attention>(stage.anchor).feature}, f);
  for (const Output& output : stage.outputs) {
    const bool isOfRow = output.value == names.largest || output.value == names.total;
    storeOutput(b, output, isOfRow ? rows : elements);
  }
}

void AttentionTask::forEachLaterStep(
    Builder& b, RunningSoftmax& softmax,
    const std::function<void(const Expr&, const RunningSoftmax::Keys&)>& attend) const {
  b.loop(visit.masked - 1, [&](const Expr& before) {
    attend(before + 1, softmax.place(visit.tileAt(before + 1) * j.extent() + j, boolean(true)));
  });
  b.loop(visit.steps - visit.masked,
         [&](const Expr& before) { attend(visit.masked + before, softmax.placePlain()); });
}

}  // namespace smalti::internal::codegen
