// Attention of one query on a CPU, a block of keys at a time. Vectors run along a key for its
// products, along the block for the softmax, and along a value for the sum.

#include "codegen/templates/common/decode_attention.h"

#include <cmath>

#include "codegen/templates/cpu/attention/paged_prefill.h"

namespace smalti::internal::codegen {
namespace {

constexpr int64_t blockKeys = 32;

void attendAlone(Builder& b, const DecodeAttentionTask& task) {
  const Attention& anchor = task.anchor;
  const ElementType type = task.stage.result.type();
  const int64_t depth = sizeOf({anchor.depth}, {}), features = sizeOf({anchor.feature}, {});
  const Expr d = b.arange(depth), f = b.arange(features), j = b.arange(blockKeys);
  // For each member of the group.
  const int queries = b.scratch(type, task.members * depth);
  const int scores = b.scratch(type, task.members * blockKeys);
  const int largests = b.scratch(type, task.members), totals = b.scratch(type, task.members);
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

      const Expr rescale = softmax::ofValues(anchor, softmax::rescaleOf(shrink, earlier, total));
      const Expr mixed = b.tile({f}, b.load(mixeds, member * features + f) * rescale);
      b.loop(count, [&](const Expr& key) {
        const Point value = range.at(task.point, first + key).at({anchor.feature}, f);
        b.assign(mixed, multiplyAdd(b.load(scores, member * blockKeys + key),
                                    value.orZero(range.values), mixed));
      });
      b.store(mixeds, member * features + f, mixed);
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
  b.when(cpu::attendToRun(b, problem, task), [&] { attendAlone(b, task); });
  return b.finish(problem.sizes);
}

}  // namespace

Candidates cpuDecodeAttentionCandidates(const Problem& problem) {
  return {[=] { return decodeAttention(problem); }};
}

}  // namespace smalti::internal::codegen
