// Running totals and sorting.

#include "ops/library/common/support.h"
#include "ops/library/operators.h"

namespace smalti::internal::inline ops {

using enum ElementType;

Expr sortKey(const Expr& x) {
  const bool wide = bytesOf(x.type()) == 8;
  const ElementType signedType = wide ? Int64 : Int32, keyType = wide ? UInt64 : UInt32;
  if (!isFloat(x.type()) && !isSigned(x.type())) return cast(x, keyType);
  Expr integer = cast(x, signedType);
  if (isFloat(x.type())) {
    const Expr largest = identityOf(Combiner::Minimum, signedType);
    const Expr bits = bitcast(x, signedType), magnitude = bits & largest;
    const int64_t infinity = wide ? int64_t{0x7ff} << 52 : 0xff << 23;
    integer = where(magnitude > infinity, largest, where(bits < 0, -magnitude, magnitude));
  }
  return bitcast(apply(Op::Xor, {integer, identityOf(Combiner::Maximum, signedType)}), keyType);
}

Array cumulative(const Array& input, Combiner combiner, int64_t axis, bool exclusive,
                 bool reverse) {
  GraphBuilder& builder = *input.builder;
  const int position = checkedAxis(axis, input.rank());
  const auto mirrored = [&](const Exprs& i) {
    return reverse ? replaced(i, position, input.shape[position] - 1 - i[position]) : i;
  };
  const Exprs axes = axesOf(input.shape);
  const Expr source = axes[position] - (exclusive ? 1 : 0);
  const Expr body = guardedWhere(source >= 0, input(mirrored(replaced(axes, position, source))),
                                 identityOf(combiner, computeType(input.type)));
  Array totals = builder.add(input.type, input.shape, Scan{combiner, axes[position], body});
  if (!reverse) return totals;
  return builder.map(input.type, input.shape, [&](const Exprs& i) { return totals(mirrored(i)); });
}

Array sortedPositions(const Array& input, const Expr& count, bool descending) {
  GraphBuilder& builder = *input.builder;
  const int last = input.rank() - 1;
  const Expr& length = input.shape[last];
  requireCountable(builder, length);
  const Expr candidate = axis(input.rank(), length);
  const Exprs row = part(axesOf(input.shape), 0, last);
  const auto keyAt = [&](const Expr& position) {
    const Expr key = sortKey(cast(input(join(row, {position})), input.type));
    return descending ? !key : key;
  };
  const auto sort = [&](const Expr& kept, const Expr& key, int bits = 32) {
    const Expr high = bits < 32 ? apply(Op::ShiftRight, {key, 32 - bits}) : key;
    return builder.add(Int32, replaced(input.shape, last, kept),
                       Sort{candidate, cast(high, UInt32), bits});
  };
  // As a Float32, a 16-bit float has a sign, 8 bits of exponent and its own fraction.
  if (input.type == Float16 || input.type == BFloat16)
    return sort(count, keyAt(candidate), input.type == Float16 ? 19 : 16);
  if (bytesOf(input.type) < 8 || count == 0) return sort(count, keyAt(candidate));
  // The second sort, by the high halves, keeps the order of the low ones.
  const Array low = sort(length, keyAt(candidate));
  const Expr key = keyAt(checkedIndex(low(join(row, {candidate})), length));
  return gatherElements(low, sort(count, apply(Op::ShiftRight, {key, 32})), last);
}

Arrays topK(const Array& input, const Expr& count, int64_t axis, bool largest) {
  const int position = checkedAxis(axis, input.rank());
  input.builder->require((count >= 0) & (count <= input.shape[position]),
                         "cannot take {} from axis {} of {}", toString(count), position,
                         toString(input.shape));
  Integers swap = axesFrom(0, input.rank());
  std::swap(swap[position], swap.back());
  const Array positions = transpose(sortedPositions(transpose(input, swap), count, largest), swap);
  return {gatherElements(input, positions, axis), convert(positions, Int64)};
}

}  // namespace smalti::internal::inline ops
