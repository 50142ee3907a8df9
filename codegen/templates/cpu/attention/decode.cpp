// Attention of one query on a CPU, a block of keys at a time. Vectors run along a key for its
// products, along the block for the softmax, and along a value for the sum.

#include "codegen/templates/common/decode_attention.h"

#include <algorithm>
#include <cmath>

#include "codegen/templates/cpu/attention/paged_prefill.h"

namespace smalti::internal::codegen {
namespace {

constexpr int64_t blockKeys = 32;

/// Asks for the row of `operand` that is a block after `key`. A head's rows are short and far apart
/// in a paged cache, so the processor does not foresee them.
void prefetchAhead(Builder& b, const DecodeAttentionTask& task, const KeyRange& range,
                   const Expr& operand, const Expr& key, const Expr& along, const Expr& lanes) {
  const Point point =
      range.at(task.point, minimum(key + blockKeys, range.end - 1)).with(along, lanes);
  for (const Expr& read : collect(operand, Op::Load)) {
    const Expr& offset = read.operand(0);
    if (isTrue(read.mask()) && contains(offset, range.key) && strideOf(offset, along) == 1)
      b.prefetch(read.id(), point(offset));
  }
}

/// How many of a group's heads keep their sums in registers together, and read each value once.
int64_t headsTogether(const Target& target, int64_t members, int64_t bytesEach) {
  const int64_t room = target.vectorRegisters * 3 / 4 / divideUp(bytesEach, target.vectorBytes);
  int64_t heads = std::clamp<int64_t>(room, 1, members);
  while (members % heads != 0) --heads;
  return heads;
}

void attendAlone(Builder& b, const Target& target, const DecodeAttentionTask& task) {
  const Attention& anchor = task.anchor;
  const ElementType type = task.stage.result.type();
  const int64_t depth = sizeOf({anchor.depth}, {}), features = sizeOf({anchor.feature}, {});
  const Expr d = b.arange(depth), f = b.arange(features), j = b.arange(blockKeys);
  const int64_t together = headsTogether(target, task.members, features * bytesOf(type));
  const Exprs sums = b.arange(std::vector{together, features});
  // For each member of the group.
  const int queries = b.scratch(type, task.members * depth);
  const int scores = b.scratch(type, task.members * blockKeys);
  const int largests = b.scratch(type, task.members), totals = b.scratch(type, task.members);
  const int rescales = b.scratch(type, task.members);
  const int mixeds = b.scratch(type, task.members * features);
  b.loop(task.members, [&](const Expr& member) {
    const Point point = task.point.within(task.group, member).at({anchor.depth}, d);
    b.store(queries, member * depth + d, point.orZero(anchor.queries));
    b.store(largests, member, -INFINITY);
    b.store(totals, member, 0);
    b.store(mixeds, member * features + f, 0);
  });

  const auto attend = [&](const KeyRange& range, const Expr& first) {
    const Expr count = minimum(range.end - first, blockKeys);
    b.loop(count, [&](const Expr& key) {
      const Point point = range.at(task.point, first + key).at({anchor.depth}, d);
      prefetchAhead(b, task, range, range.keys, first + key, anchor.depth, d);
      const Expr keys = b.tile({d}, point.orZero(range.keys));
      for (int64_t member = 0; member < task.members; ++member) {
        const Expr terms = b.load(queries, member * depth + d) * keys;
        b.store(scores, member * blockKeys + key, b.reduce(Combiner::Sum, terms, {d}));
      }
    });
    b.loop(task.members, [&](const Expr& member) {
      const Point keys =
          range.at(task.point, first + j).within(task.group, member).onlyIf(j < count);
      const Point point = keys.with(anchor.product, b.keep(b.load(scores, member * blockKeys + j)));
      const Expr score = b.tile({j}, where(point.valid, point(anchor.score), -INFINITY));
      const Expr before = b.keep(b.load(largests, member));
      const Expr largest = b.keep(maximum(before, b.reduce(Combiner::Maximum, score, {j})));
      const Expr weights = b.tile({j}, softmax::weightOf(score, largest));
      const Expr shrink = b.keep(softmax::weightOf(before, largest));
      const Expr earlier = b.keep(b.load(totals, member));
      const Expr total =
          b.keep(multiplyAdd(earlier, shrink, b.reduce(Combiner::Sum, weights, {j})));
      b.store(largests, member, largest);
      b.store(totals, member, total);
      b.store(scores, member * blockKeys + j,
              softmax::ofValues(anchor, weights * softmax::unitOf(total)));
      b.store(rescales, member,
              softmax::ofValues(anchor, softmax::rescaleOf(shrink, earlier, total)));
    });
    b.loop(task.members / together, [&](const Expr& set) {
      const Expr member = set * together + sums[0], place = member * features + sums[1];
      const Expr mixed = b.tile(sums, b.load(mixeds, place) * b.load(rescales, member));
      b.loop(count, [&](const Expr& key) {
        prefetchAhead(b, task, range, range.values, first + key, anchor.feature, f);
        const Point value = range.at(task.point, first + key).at({anchor.feature}, sums[1]);
        b.assign(mixed, multiplyAdd(b.load(scores, member * blockKeys + key),
                                    value.orZero(range.values), mixed));
      });
      b.store(mixeds, place, mixed);
    });
  };
  const auto attendAll = [&](const KeyRange& range) {
    b.loop(maximum(ceilDivide(range.end - range.first, blockKeys), 0),
           [&](const Expr& block) { attend(range, range.first + block * blockKeys); });
  };
  attendAll(task.old);
  b.when(task.isLast, [&] { attendAll(task.fresh); });
  b.loop(task.members, [&](const Expr& member) {
    task.storeOutputs(
        b, member, f,
        {b.load(largests, member), b.load(totals, member), b.load(mixeds, member * features + f)});
  });
}

Program decodeAttention(const Problem& problem) {
  Builder b(problem.stage, "decode_attention");
  const DecodeAttentionTask task(b, problem.stage, 1);
  b.when(cpu::attendToRun(b, problem, task), [&] { attendAlone(b, problem.target, task); });
  return b.finish(problem.sizes);
}

}  // namespace

Candidates cpuDecodeAttentionCandidates(const Problem& problem) {
  return {[=] { return decodeAttention(problem); }};
}

}  // namespace smalti::internal::codegen
