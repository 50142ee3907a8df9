#include "engine/compiler/passes/analysis/attention_mask.h"

#include <algorithm>
#include <cmath>

#include "ops/expr/expr_queries.h"

namespace smalti::internal::engine {
namespace {

void addBias(AttentionMask& mask, const Expr& bias) {
  for (const int hiding : {1, 2}) {
    if (bias.op() != Op::Select || !bias.operand(hiding).real() || bias.operand(hiding).real() == 0)
      continue;
    const Expr shown = hiding == 2 ? bias.operand(0) : !bias.operand(0);
    AttentionMask inner;
    addBias(inner, bias.operand(3 - hiding));
    mask.isPlain = mask.isPlain & shown & inner.isPlain;
    if (bias.operand(hiding).real() == -INFINITY) mask.isSeen = mask.isSeen & shown & inner.isSeen;
    return;
  }
  mask.isPlain = mask.isPlain & equal(bias, 0);
}

std::optional<AttentionMask> maskOf(const Expr& score, const Expr& product) {
  if (score == product) return AttentionMask{product};
  Exprs operands = score.operands();
  const auto holds = [&](const Expr& operand) { return contains(operand, product); };
  if (std::ranges::count_if(operands, holds) != 1) return std::nullopt;
  const auto side = std::ranges::find_if(operands, holds) - operands.begin();
  auto mask = maskOf(operands[side], product);
  if (!mask) return std::nullopt;

  const Op op = score.op();
  if (op == Op::Add || (op == Op::Subtract && side == 0)) {
    addBias(*mask, op == Op::Add ? operands[1 - side] : -operands[1]);
    return mask;
  }
  if (op == Op::Select && side > 0) {
    const Expr shown = side == 1 ? operands[0] : !operands[0];
    mask->isPlain = mask->isPlain & shown;
    mask->isSeen = operands[3 - side].real() == -INFINITY ? mask->isSeen & shown : boolean(true);
    return mask;
  }
  if (op == Op::Multiply || (op == Op::Divide && side == 0)) {
    const double factor = operands[1 - side].real().value_or(0);
    if (!(factor > 0) || !std::isfinite(factor)) return std::nullopt;
    mask->slope *= op == Op::Multiply ? factor : 1 / factor;
  } else if (op == Op::Tanh) {
    mask->isSeen = boolean(true);
  } else if (op != Op::Narrow && op != Op::Exact) {
    return std::nullopt;
  }
  operands[side] = mask->plainScore;
  mask->plainScore = withOperands(score, operands);
  return mask;
}

/// An integer as an Index, if it is a sum of positions and modest constants.
Expr asIndex(const Expr& integer) {
  if (has(integer, Op::Load)) return {};
  if (integer.type() == ElementType::Index) return integer;
  if (integer.type() != ElementType::Int64) return {};
  if (const auto value = integer.integer())
    return *value == static_cast<int32_t>(*value) ? Expr(*value) : Expr();
  if (integer.op() == Op::Cast) return asIndex(integer.operand(0));
  if (integer.op() != Op::Add && integer.op() != Op::Subtract) return {};
  const Expr left = asIndex(integer.operand(0)), right = asIndex(integer.operand(1));
  if (!left.defined() || !right.defined()) return {};
  return integer.op() == Op::Add ? left + right : left - right;
}

/// Adds Indexes that are all at least zero just where `condition` is `wanted`.
bool addMargins(const Expr& condition, bool wanted, Exprs& margins) {
  if (isTrue(wanted ? condition : !condition)) return true;
  const Op op = condition.op();
  if (op == Op::Not) return addMargins(condition.operand(0), !wanted, margins);
  if (op == (wanted ? Op::And : Op::Or))
    return addMargins(condition.operand(0), wanted, margins) &&
           addMargins(condition.operand(1), wanted, margins);
  if (op != Op::Less && op != Op::LessEqual) return false;
  const Expr left = asIndex(condition.operand(0)), right = asIndex(condition.operand(1));
  if (!left.defined() || !right.defined()) return false;
  const Expr margin = right - left - (op == Op::Less ? 1 : 0);
  margins.push_back(wanted ? margin : -1 - margin);
  return true;
}

}  // namespace

std::optional<AttentionMask> maskOf(const Attention& attention) {
  return maskOf(attention.score, attention.product);
}

std::optional<std::pair<Expr, Expr>> solveForKeys(const Attention& attention,
                                                  const Expr& condition) {
  Exprs margins;
  if (!addMargins(condition, true, margins)) return std::nullopt;
  const Expr& keys = attention.key.extent();
  Expr first = 0, end = keys;
  for (const Expr& margin : margins) {
    const auto stride = strideOf(margin, attention.key);
    if (!stride || (*stride != 1 && *stride != -1)) return std::nullopt;
    const Expr rest = margin - *stride * attention.key, bound = *stride == 1 ? -rest : rest + 1;
    const auto rise = strideOf(bound, attention.query);
    if (!rise || !isTrue(*rise >= 0)) return std::nullopt;
    if (*stride == 1) {
      first = maximum(first, bound);
    } else {
      end = minimum(end, bound);
    }
  }
  return std::pair(minimum(first, keys), maximum(end, 0));
}

}  // namespace smalti::internal::engine
