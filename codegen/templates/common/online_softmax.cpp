#include "codegen/templates/common/online_softmax.h"

#include <cmath>
#include <numbers>
#include <span>

namespace smalti::internal::codegen::softmax {
namespace {

Expr bitsOf(const Expr& real) {
  return bitcast(real, bytesOf(real.type()) == 4 ? ElementType::UInt32 : ElementType::UInt64);
}

/// The bits of a positive number rounded down to a power of two.
Expr exponentOf(const Expr& real) {
  return bitsOf(real) & bitsOf(realConstant(real.type(), INFINITY));
}

}  // namespace

Sums sumsOfShare(ElementType type) {
  return {variable(2, type), variable(3, type), variable(4, type)};
}

Exprs shareAxesOf(const Stage& stage) {
  const size_t own = std::get<Attention>(stage.anchor).batch.size() + 2;
  return stage.axes.size() > own ? Exprs{stage.axes.back()} : Exprs();
}

Sums merge(const Attention& attention, const std::vector<Sums>& parts) {
  const Expr zero = realConstant(parts[0].total.type(), 0);
  Sums all{parts[0].largest, zero, zero};
  for (const Sums& part : std::span(parts).subspan(1))
    all.largest = maximum(all.largest, part.largest);
  for (const Sums& part : parts)
    all.total = multiplyAdd(weightOf(part.largest, all.largest), part.total, all.total);
  for (const Sums& part : parts) {
    const Expr rescale = rescaleOf(weightOf(part.largest, all.largest), part.total, all.total);
    all.mixed = multiplyAdd(ofValues(attention, rescale), part.mixed, all.mixed);
  }
  return all;
}

Expr exp2WithSubnormals(const Expr& x) {
  const Expr tiny = x < -126.0;
  const Expr power = apply(Op::Exp2, {where(tiny, x * 0.5, x)});
  return where(tiny, power * power, power);
}

Expr weightOf(const Expr& score, const Expr& largest) {
  // A mask may be the lowest float, which would overflow if it were scaled before the shift.
  const Expr shift = where(equal(largest, -INFINITY), 0, largest);
  return exp2WithSubnormals((score - shift) * std::numbers::log2e);
}

Expr unitOf(const Expr& total) {
  const auto bits = [&](double real) { return bitsOf(realConstant(total.type(), real)); };
  // Adding and subtracting the bits of powers of two multiplies and divides them.
  return where(total > 0, bitcast(bits(1) + bits(0.5) - exponentOf(total), total.type()), 0);
}

Expr rescaleOf(const Expr& shrink, const Expr& before, const Expr& after) {
  return shrink * (bitcast(exponentOf(before), before.type()) * 2.0 * unitOf(after));
}

Expr ofValues(const Attention& attention, const Expr& factor) {
  return attention.mayZeroRows() ? where(factor > 0, factor, 0) : factor;
}

Expr finalFactorOf(const Attention& attention, const Expr& total) {
  return where(attention.isZeroed(total), 0, 1.0 / (total * unitOf(total)));
}

KeyRanges rangesOfTile(const Attention& anchor, const Point& head, const Expr& firstQuery,
                       int64_t count) {
  const KeyRanges& each = anchor.ranges.value();
  const auto over = [&](Combiner combiner, const Expr& bound) {
    const auto at = [&](int64_t row) {
      return head.with(anchor.query, minimum(firstQuery + std::min(row, count - 1),
                                             anchor.query.extent() - 1))(bound);
    };
    Expr found = at(0);
    for (int64_t row = 0; row < count - 1 && contains(bound, anchor.query);)
      found = combine(combiner, found, at(row += KeyRanges::span));
    return found;
  };
  using enum Combiner;
  return {over(Minimum, each.first), over(Maximum, each.end), over(Maximum, each.plainFirst),
          over(Minimum, each.plainEnd), each.plainScore};
}

}  // namespace smalti::internal::codegen::softmax
