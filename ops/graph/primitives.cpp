#include "ops/graph/primitives.h"

#include <limits>

#include "ops/expr/expr_queries.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

Expr extreme(ElementType type, bool highest) {
  if (type == ElementType::Bool) return boolean(highest);
  if (isFloat(type)) {
    constexpr double infinity = std::numeric_limits<double>::infinity();
    return realConstant(type, highest ? infinity : -infinity);
  }
  const uint64_t ones = ~uint64_t{0} >> (64 - 8 * bytesOf(type));
  if (isUnsigned(type)) return integerConstant(type, highest ? ones : 0);
  return integerConstant(type, highest ? ones >> 1 : ~(ones >> 1));
}

}  // namespace

Expr identityOf(Combiner combiner, ElementType type) {
  switch (combiner) {
    case Combiner::Sum: return integerConstant(type, 0);
    case Combiner::Product: return integerConstant(type, 1);
    case Combiner::Minimum: return extreme(type, true);
    case Combiner::Maximum: return extreme(type, false);
  }
  internalError("unknown combiner");
}

Expr combine(Combiner combiner, const Expr& left, const Expr& right) {
  const bool logical = left.type() == ElementType::Bool;
  if (combiner == Combiner::Sum && isFloat(right.type()) && right.op() == Op::Multiply)
    return multiplyAdd(right.operand(0), right.operand(1), left);
  switch (combiner) {
    case Combiner::Sum: return logical ? left | right : left + right;
    case Combiner::Product: return logical ? left & right : left * right;
    case Combiner::Minimum: return logical ? left & right : minimum(left, right);
    case Combiner::Maximum: return logical ? left | right : maximum(left, right);
  }
  internalError("unknown combiner");
}

Exprs Conv::depth() const { return joined({{groupChannel}, mapped(windows, &Window::tap)}); }

Expr Attention::isZeroed(const Expr& total) const {
  return hidden | (boolean(zeroUndefinedRows) & !(total > 0)) | equal(key.extent(), 0);
}

}  // namespace smalti::internal::inline ops
