#include "codegen/tile/split_products.h"

#include <cmath>

#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

constexpr std::pair<int, int> threeProducts[] = {{1, 0}, {0, 1}, {0, 0}};
constexpr std::pair<int, int> sixProducts[] = {{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}};

// Their scales make the least subnormal a normal tf32, and the least bfloat16.
constexpr SplitFormat tensorFloats{"3xtf32", ElementType::Float32, 11,  2,
                                   0x1p23,   threeProducts,        256, 8e-8};
constexpr SplitFormat bfloats{"6xbf16", ElementType::BFloat16, 8,  3,
                              0x1p16,   sixProducts,           16, 4.5e-8};

}  // namespace

const SplitFormat& formatOf(Split split) {
  SMALTI_CHECK(split != Split::None);
  return split == Split::TensorFloat ? tensorFloats : bfloats;
}

Split splitFor(const Expr& terms) {
  for (const Split split : {Split::TensorFloat, Split::BFloat}) {
    if (isTrue(terms >= formatOf(split).shortestSum)) return split;
  }
  return Split::None;
}

Exprs piecesOf(const Expr& value, Split split) {
  // Veltkamp's splitting: adding a far larger multiple of a number rounds it to nearest. That
  // leaves the next piece a random sign, so what the products leave out has no bias.
  const SplitFormat& format = formatOf(split);
  const double larger = std::ldexp(1.0, 24 - format.bits);
  Exprs pieces = {value};
  for (double scale = format.scale; std::ssize(pieces) < format.pieces; scale = 1) {
    const Expr rest = pieces.back();
    pieces.back() = multiplyAdd(rest, -larger * scale, rest * ((larger + 1) * scale));
    pieces.push_back(multiplyAdd(rest, scale, -pieces.back()));
  }
  return pieces;
}

Expr plusUnbiased(const Expr& sum, const Expr& addend, Split split) {
  // A sum of small integers has lost nothing.
  const Expr looksExact = equal(bitcast(sum, ElementType::UInt32) & 15, 0);
  return sum + where(looksExact, addend, multiplyAdd(sum, formatOf(split).shrinkage, addend));
}

Exprs reversiblePiecesOf(const Expr& value) {
  const Exprs pieces = piecesOf(value, Split::TensorFloat);
  const Expr fits = apply(Op::Abs, {pieces[1]}) < INFINITY;
  return {where(fits, pieces[0], NAN), where(fits, pieces[1], value)};
}

Expr wholeOf(const Exprs& pieces) {
  return where(equal(pieces[0], pieces[0]), (pieces[0] + pieces[1]) * (1 / tensorFloats.scale),
               pieces[1]);
}

}  // namespace smalti::internal::codegen
