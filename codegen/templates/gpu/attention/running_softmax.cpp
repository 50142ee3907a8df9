#include "codegen/templates/gpu/attention/running_softmax.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace smalti::internal::codegen {
namespace {

using enum ElementType;

/// The score as `core` times a positive constant, which then costs nothing: it joins the constant
/// that turns exp into exp2.
struct Score {
  Expr core;
  double scale = 1;
};

/// Whether it is zero or minus infinity, which no scale changes.
bool isHardMask(const Expr& bias) {
  if (bias.op() == Op::Select) return isHardMask(bias.operand(1)) && isHardMask(bias.operand(2));
  return bias.real() == 0 || bias.real() == -INFINITY;
}

Score factorScore(const Expr& score) {
  const Exprs& operands = score.operands();
  if (score.op() == Op::MultiplyAdd) {
    const Score unfused = factorScore(operands[0] * operands[1] + operands[2]);
    return unfused.scale == 1 ? Score{score} : unfused;
  }
  if (score.op() == Op::Add || score.op() == Op::Select) {
    const size_t last = operands.size() - 1;
    for (const size_t side : {last - 1, last}) {
      if (!isHardMask(operands[2 * last - 1 - side])) continue;
      const Score inner = factorScore(operands[side]);
      Exprs masked = operands;
      masked[side] = inner.core;
      return {withOperands(score, masked), inner.scale};
    }
  }
  const bool scales = score.op() == Op::Multiply || score.op() == Op::Divide;
  for (int side = score.op() == Op::Divide ? 1 : 0; scales && side < 2; ++side) {
    const double factor = score.operand(side).real().value_or(0);
    if (!(factor > 0) || !std::isfinite(factor)) continue;
    Score inner = factorScore(score.operand(1 - side));
    inner.scale *= score.op() == Op::Divide ? 1 / factor : factor;
    // Scores that a larger one would spread are not yet far apart, as `update` needs huge ones to
    // be.
    return inner.scale <= 1 ? inner : Score{score};
  }
  return {score};
}

Expr dependsOn(const Expr& value, const Expr& product) {
  if (value == product || !contains(value, product)) return boolean(value == product);
  const Exprs& operands = value.operands();
  if (value.op() == Op::Select && !contains(operands[0], product))
    return where(operands[0], dependsOn(operands[1], product), dependsOn(operands[2], product));
  const auto reads = [&](const Expr& it) { return contains(it, product); };
  return std::ranges::count_if(operands, reads) > 1
             ? boolean(true)
             : dependsOn(*std::ranges::find_if(operands, reads), product);
}

}  // namespace

bool isMasked(const Attention& anchor) { return factorScore(anchor.score).core != anchor.product; }

Exprs keyMasksOf(const Attention& anchor) {
  Exprs loads = collect(anchor.score, Op::Load);
  std::erase_if(loads, [&](const Expr& it) { return contains(it, anchor.query); });
  return loads;
}

RunningSoftmax::RunningSoftmax(Builder& b, const Problem& problem, Point head, Point row,
                               const Expr& i)
    : b_(b),
      problem_(problem),
      anchor_(std::get<Attention>(problem.stage.anchor)),
      head_(std::move(head)),
      row_(std::move(row)),
      zero_(realConstant(problem.stage.result.type(), 0)),
      core_(factorScore(anchor_.score).core),
      toExponent_(factorScore(anchor_.score).scale * std::numbers::log2e),
      fullRange_(problem.stage.operandType != Float16),
      largest_(b.tile({i}, realConstant(zero_.type(), -INFINITY))),
      total_(b.tile({i}, zero_)),
      rescale_(b.tile({i}, zero_.type())),
      lost_(b.tile({i}, zero_)) {}

RunningSoftmax::Keys RunningSoftmax::placePlain() const {
  const Expr& score = anchor_.ranges.value().plainScore;
  const double scale = factorScore(anchor_.score).scale;
  const Score plain = factorScore(score);
  return {head_, boolean(true),
          scale == 1             ? score
          : plain.scale == scale ? plain.core
                                 : score / scale};
}

RunningSoftmax::Keys RunningSoftmax::place(const Expr& key, const Expr& inside) {
  // Rows past the last query only need to read in bounds, which most masks do anyway.
  Point point =
      (contains(core_, anchor_.query) ? row_ : head_).within({anchor_.key}, key).onlyIf(inside);
  const bool hasSpareRegisters = anchor_.key.extent().integer() && problem_.target.warpgroupMma &&
                                 problem_.stage.operandType != zero_.type();
  if (hasSpareRegisters) {
    const Point column = head_.within({anchor_.key}, key).onlyIf(inside);
    for (const Expr& read : keyMasksOf(anchor_)) point = point.with(read, b_.keep(column(read)));
  }
  return {point, inside, core_};
}

Expr RunningSoftmax::readsProducts(const Keys& keys) const {
  return keys.inside & keys.point(dependsOn(keys.core, anchor_.product));
}

/// The power of two by which weights are scaled up, so that the hardware flushes none that the
/// model has: Float32 subnormals in the exponential, and Float16 ones in some MMA units.
Expr RunningSoftmax::boostFor(const Expr& shift) const {
  if (fullRange_) return realConstant(zero_.type(), zero_.type() == Float32 ? 24 : 0);
  if (!problem_.target.flushesSubnormalOperands()) return zero_;
  // Only a fine offset keeps them within Float16's range.
  return where(apply(Op::Abs, {shift}) < 0x1p20 / toExponent_, realConstant(zero_.type(), 14), 0);
}

void RunningSoftmax::update(const Expr& scores, const Keys& keys) {
  const Expr& j = scores.operand(1);
  b_.assign(scores,
            where(keys.inside, keys.point.with(anchor_.product, scores)(keys.core), -INFINITY));
  const Expr grown = b_.keep(maximum(largest_, b_.reduce(Combiner::Maximum, scores, {j})));
  const Expr shift = b_.keep(where(equal(grown, -INFINITY), zero_, grown));

  // One multiply-add shifts and scales. What rounding `offset` loses multiplies all of a row's
  // weights alike, and cancels. A row that is all mask so far, perhaps the lowest float, would
  // lose too much; it is left unscaled, as its scores are equal or far apart: from `coarse` on,
  // neighbouring numbers differ by 8.
  const double coarse = zero_.type() == Float64 ? 0x1p55 : 0x1p26;
  const Expr factor = b_.keep(where(apply(Op::Abs, {shift}) < coarse / toExponent_,
                                    realConstant(zero_.type(), toExponent_), 1));
  const Expr boost = boostFor(shift);
  const Expr offset =
      b_.keep(boost == zero_ ? -shift * factor : multiplyAdd(-shift, factor, boost));
  const Expr lost = b_.keep(multiplyAdd(shift, factor, offset));
  b_.assign(scores, apply(Op::Exp2, {multiplyAdd(scores, factor, offset)}));

  const Expr fall = multiplyAdd(largest_ - shift, toExponent_, lost - lost_);
  b_.assign(rescale_, fullRange_ ? softmax::exp2WithSubnormals(fall) : apply(Op::Exp2, {fall}));
  b_.assign(lost_, lost);
  b_.assign(largest_, grown);
  const Expr total = b_.keep(multiplyAdd(total_, rescale_, b_.reduce(Combiner::Sum, scores, {j})));
  if (fullRange_) {
    b_.assign(scores, scores * b_.keep(softmax::unitOf(total)));
    b_.assign(rescale_, softmax::rescaleOf(rescale_, total_, total));
  }
  b_.assign(total_, total);
}

Expr RunningSoftmax::mendZeroedRows(const Expr& mixed, const Expr& f) {
  Expr zeroed = b_.keep(row_(anchor_.isZeroed(total_)));
  if (anchor_.mayZeroRows()) {
    // Weights of zero still carry a NaN in the values to the result, but NaN weights hide whether
    // there is one. Only such rows go through the values again.
    const Expr spoilt = zeroed & !equal(total_, total_);
    b_.when(spoilt, [&] {
      b_.assign(mixed, where(spoilt, zero_, mixed));
      b_.loop(anchor_.key.extent(), [&](const Expr& key) {
        const Point value = head_.with(anchor_.key, key).at({anchor_.feature}, f);
        b_.assign(mixed, where(spoilt, mixed + value.orZero(anchor_.values) * zero_, mixed));
      });
    });
  }
  return zeroed;
}

Expr RunningSoftmax::finish(const Expr& mixed, const Expr& f) {
  const Expr zeroed = mendZeroedRows(mixed, f);
  const Expr divisor = fullRange_ ? total_ * softmax::unitOf(total_) : total_;
  return mixed * b_.keep(where(zeroed, zero_, 1.0 / divisor));
}

softmax::Sums RunningSoftmax::finishShare(const Expr& mixed, const Expr& f) {
  mendZeroedRows(mixed, f);
  const Expr shrink = b_.keep(apply(Op::Exp2, {-lost_})), total = b_.keep(total_ * shrink);
  const Expr factor =
      fullRange_ ? softmax::rescaleOf(shrink, total_, total) : shrink * softmax::unitOf(total);
  return {largest_ * factorScore(anchor_.score).scale, total,
          mixed * b_.keep(softmax::ofValues(anchor_, factor))};
}

}  // namespace smalti::internal::codegen
