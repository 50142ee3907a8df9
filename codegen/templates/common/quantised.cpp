#include "codegen/templates/common/quantised.h"

#include "ops/expr/expr_walk.h"

namespace smalti::internal::codegen {
namespace {

using enum ElementType;

constexpr int64_t longestBlock = 256;
constexpr int64_t shortestBlock = 16;

Quantised ofByte(const Expr& byte) {
  const Expr one = realConstant(Float32, 1), zero = realConstant(Float32, 0);
  for (int side = 0; byte.op() == Op::And && side < 2; ++side) {
    const int64_t mask = byte.operand(side).integer().value_or(-1);
    if (mask >= 0 && mask < 16) return {cast(byte, UInt32), 4, zero, one};
  }
  if (byte.type() == UInt8) return {cast(byte, UInt32), 8, zero, one};
  return {cast(cast(byte, Int32) + 128, UInt32), 8, zero + 128, one};
}

std::optional<Quantised> decompose(const Expr& expr) {
  const Op op = expr.op();
  if (expr.type() != Float32 && expr.type() != Int32) return std::nullopt;
  if (op == Op::Cast) {
    const ElementType from = expr.operand(0).type();
    if (from == Int8 || from == UInt8) return ofByte(expr.operand(0));
    return from == Int32 ? decompose(expr.operand(0)) : std::nullopt;
  }
  if (op == Op::Select) {
    const auto first = decompose(expr.operand(1)), second = decompose(expr.operand(2));
    if (!first || !second || first->bits != second->bits) return std::nullopt;
    const auto choose = [&](Expr Quantised::* part) {
      return where(expr.operand(0), *first.*part, *second.*part);
    };
    return Quantised{choose(&Quantised::code), first->bits, choose(&Quantised::zero),
                     choose(&Quantised::scale)};
  }
  const int sides = op == Op::Multiply || op == Op::Add ? 2 : op == Op::Subtract ? 1 : 0;
  for (int side = 0; side < sides; ++side) {
    auto found = decompose(expr.operand(side));
    if (!found) continue;
    const Expr other = cast(expr.operand(1 - side), Float32);
    if (op == Op::Multiply && expr.type() == Float32) {
      found->scale = found->scale * other;
    } else if (op != Op::Multiply && found->scale.real() == 1) {
      const Expr taken = op == Op::Subtract ? other : -other;
      found->zero = found->zero.real() == 0 ? taken : found->zero + taken;
    } else {
      continue;
    }
    return found;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Quantised> asQuantised(const Expr& weights, const Expr& depth) {
  auto found = weights.type() == Float32 ? decompose(weights) : std::nullopt;
  if (!found || !depth.extent().integer()) return std::nullopt;
  for (found->block = longestBlock; found->block >= shortestBlock; found->block /= 2) {
    const Expr within = axis(-1, found->block);
    const Expr position =
        axis(-2, ceilDivide(depth.extent(), found->block)) * found->block + within;
    const auto varies = [&](const Expr& part) {
      return contains(substitute(part, {depth}, {position}), within);
    };
    if (!varies(found->zero) && !varies(found->scale)) return found;
  }
  return std::nullopt;
}

bool staysPacked(const Expr& weights, const Exprs& depth) {
  const auto found = depth.size() == 1 ? asQuantised(weights, depth[0]) : std::nullopt;
  return found && (found->bits < 8 || contains(found->scale, depth[0]));
}

}  // namespace smalti::internal::codegen
