#include "codegen/templates/cpu/attention/paged_prefill.h"

#include <algorithm>

#include "codegen/templates/common/paged_attention.h"
#include "codegen/templates/cpu/attention/attention.h"

namespace smalti::internal::codegen::cpu {
namespace {

/// Enough queries to pay for each copy of a key, and few enough to leave tasks for many threads.
constexpr int64_t blockTokens = 64;
constexpr int64_t fewestTokens = 8;

/// The stage for the tokens from `first` on, whose queries are those of the task's heads.
Stage stageOfRun(Builder& b, const DecodeAttentionTask& task, const PagedKeys& paged,
                 const Expr& first, const Expr& count) {
  const Attention& anchor = task.anchor;
  const auto atToken = [&](const Expr& token) {
    Point point = task.point;
    point.to[std::ranges::find(point.from, paged.token) - point.from.begin()] = token;
    return point;
  };
  const Point last = atToken(first + count - 1);
  const Expr length = b.keep(last(paged.position)) + 1;
  const Expr query = b.newAxis(count * task.members);
  const Expr key = b.newAxis(minimum(maximum(length, 1), anchor.key.extent()));
  const Point row = atToken(first + query / task.members)
                        .within(task.group, query % task.members)
                        .with(anchor.key, key);

  Stage stage = withQueries(task.stage, query, row);
  auto& it = std::get<Attention>(stage.anchor);
  it.key = key;
  it.ranges->end = row(it.ranges->end);
  for (Expr* body : {&it.keys, &it.values}) *body = last.with(anchor.key, key)(*body);
  it.ranges->first = it.ranges->plainFirst = it.ranges->plainEnd = zeroOf(ElementType::Int32);
  return stage;
}

}  // namespace

Expr attendToRun(Builder& b, const Problem& problem, const DecodeAttentionTask& task) {
  const std::optional<PagedKeys> paged = asPaged(task.anchor);
  if (!paged || sizeOf({paged->token}, problem.sizes) < fewestTokens || !task.shareAxes.empty())
    return boolean(true);
  const Expr &tokens = paged->token.extent(), own = task.point(paged->token);
  const Expr block = own / blockTokens * blockTokens, j = b.arange(blockTokens);
  const Point other = Point().with(paged->token, minimum(block + j, tokens - 1));
  const Expr apart =
      b.keep(!((block + j < tokens) & equal(other(paged->sequence), task.point(paged->sequence)) &
               equal(other(paged->position) - block - j, task.point(paged->position) - own)));
  // The nearest place on one side of the task's own token that is not in its run.
  const auto edge = [&](Combiner combiner, const Expr& isOnSide, int64_t otherwise) {
    const Expr places = where(apart & isOnSide, cast(j, ElementType::Int32), otherwise);
    return b.keep(cast(b.reduce(combiner, places, {j}), ElementType::Index));
  };
  const Expr start = edge(Combiner::Maximum, block + j < own, -1) + 1;
  const Expr count = b.keep(edge(Combiner::Minimum, block + j > own, blockTokens) - start);
  const Expr first = block + minimum(maximum(start, 0), blockTokens - 1);

  // Each KV head has another of the run's tasks, since neighbours go to the same thread.
  const Exprs heads = headAxesOf(task.anchor, *paged);
  const Expr leads = equal(own, first + task.point(flat(heads)) * count / countOf(heads));
  b.when((count >= fewestTokens) & leads, [&] {
    const int64_t most = std::min(blockTokens, sizeOf({paged->token}, problem.sizes));
    const Stage stage = stageOfRun(b, task, *paged, first, minimum(maximum(count, 1), most));
    attendInTiles(b, {stage, problem.target, problem.sizes});
  });
  return count < fewestTokens;
}

}  // namespace smalti::internal::codegen::cpu
