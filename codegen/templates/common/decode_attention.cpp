#include "codegen/templates/common/decode_attention.h"

#include <algorithm>

#include "codegen/templates/common/handover.h"

namespace smalti::internal::codegen {

Exprs taskAxesOf(const Attention& attention) {
  Exprs axes;
  int64_t members = 1;
  for (const Expr& position : attention.batch) {
    const int64_t extent = position.extent().integer().value_or(0);
    if (extent < 1 || members * extent > largestHeadGroup || contains(attention.keys, position) ||
        contains(attention.values, position)) {
      axes.push_back(position);
    } else {
      members *= extent;
    }
  }
  return axes;
}

Expr cachedKeysOf(const Attention& attention) {
  for (const Expr& test : collect(attention.keys, Op::Less)) {
    const Expr& bound = test.operand(1);
    if (test.operand(0) != attention.key || has(bound, Op::Axis) || has(bound, Op::Load) ||
        !isTrue(bound > 0)) {
      continue;
    }
    const Expr old = substitute(attention.keys, {attention.key}, {axis(-1, bound)});
    if (old.op() != Op::Load) continue;
    return isTrue(bound <= attention.key.extent()) ? bound : minimum(bound, attention.key.extent());
  }
  return attention.key.extent();
}

Point KeyRange::at(const Point& task, const Expr& position) const {
  return task.with(key, position).with(original, position);
}

DecodeAttentionTask::DecodeAttentionTask(Builder& b, const Stage& stage, int64_t multiple)
    : stage(stage), anchor(std::get<Attention>(stage.anchor)), group(anchor.batch) {
  const Exprs outer = taskAxesOf(anchor);
  for (const Expr& position : outer) std::erase(group, position);
  members = *countOf(group).integer();
  shareAxes = softmax::shareAxesOf(stage);
  const int64_t shares = *countOf(shareAxes).integer();
  const Exprs task = b.tasks({shares, countOf(outer)});
  point = Point().within(outer, task[1]).within({anchor.query}, 0).within(shareAxes, task[0]);
  isLast = equal(task[0], shares - 1);

  const Expr &length = anchor.key.extent(), cached = cachedKeysOf(anchor);
  const int64_t ofCache = shares > 1 && cached != length ? shares - 1 : shares;
  Expr first = 0, end = cached;
  if (anchor.ranges) {
    const auto index = [&](const Expr& it) { return b.keep(cast(point(it), ElementType::Index)); };
    first = index(anchor.ranges->first);
    end = minimum(index(anchor.ranges->end), cached);
  }
  const Expr each = ceilDivide(maximum(end - first, 0), ofCache * multiple) * multiple;
  // Over a shorter axis, the operands lose their choice between old and new.
  const Expr key = b.newAxis(cached);
  old = {substitute(anchor.keys, {anchor.key}, {key}),
         substitute(anchor.values, {anchor.key}, {key}),
         key,
         anchor.key,
         first + task[0] * each,
         minimum(first + task[0] * each + each, end)};
  fresh = {anchor.keys, anchor.values, anchor.key, anchor.key, cached, length};
}

void DecodeAttentionTask::storeOutputs(Builder& b, const Expr& member, const Expr& feature,
                                       const softmax::Sums& sums) const {
  const softmax::Sums share = softmax::sumsOfShare(stage.result.type());
  const Point head = point.within(group, member);
  Attention placed = anchor;
  placed.hidden = head(anchor.hidden);
  const Point row = head.with(stage.result, sums.mixed * softmax::finalFactorOf(placed, sums.total))
                        .with(share.largest, sums.largest)
                        .with(share.total, sums.total)
                        .with(share.mixed, sums.mixed);
  for (const Output& output : stage.outputs) {
    const bool alongFeatures = contains(output.offset, anchor.feature) ||
                               containsAny(output.value, Exprs{stage.result, share.mixed});
    const Point place = alongFeatures ? row.at({anchor.feature}, feature) : row;
    b.when(containsAny(output.offset, shareAxes) ? boolean(true) : isLast,
           [&] { storeOutput(b, output, place); });
  }
}

/// Its other stages are small ones that read what the attention does: they append the new keys and
/// values to a KV cache. Each task does their work for its own head.
Verdict acceptDecodeAttention(const Kernel& kernel, const Target& target) {
  const Stage& main = kernel.mainStage();
  const auto* attention = std::get_if<Attention>(&main.anchor);
  const auto others = std::ranges::count_if(kernel.stages, &Stage::is<Pointwise>);
  if (!attention || !isDecodeAttention(*attention) || others + 1 != kernel.stages.size()) return {};

  Stage all = main;
  const Exprs axes = joined({taskAxesOf(*attention), {attention->feature}});
  for (const Stage& stage : kernel.stages) {
    if (std::ranges::any_of(kernel.stages, [&](const Stage& it) { return feeds(stage, it); }))
      return Refusal{"one stage needs the results of another"};
    if (&stage == &main) continue;
    if (countOf(stage.axes) != countOf(axes))
      return Refusal{"the other stage does not have one element for each of a new value's"};
    const Point place = Point().within(stage.axes, flat(axes));
    for (const Output& output : stage.outputs)
      all.outputs.push_back({output.buffer, place(output.offset), place(output.value)});
  }
  return accepted(all, target,
                  target.isGpu() ? decodeAttentionCandidates : cpuDecodeAttentionCandidates);
}

}  // namespace smalti::internal::codegen
