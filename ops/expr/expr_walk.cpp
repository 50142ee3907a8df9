#include "ops/expr/expr_walk.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ops/expr/walk_memory.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

using Rewritten = std::pmr::unordered_map<const ExprNode*, Expr>;

void visit(const Expr& node, std::pmr::unordered_set<const ExprNode*>& seen,
           const std::function<void(const Expr&)>& visitor) {
  if (!seen.insert(&node.node()).second) return;
  if (node.op() != Op::Axis) {
    for (const Expr& operand : node.operands()) visit(operand, seen, visitor);
  }
  visitor(node);
}

template <class Rule>
const Expr& rebuild(const Expr& node, Rewritten& done, const Rule& rule) {
  if (const auto found = done.find(&node.node()); found != done.end()) return found->second;
  Expr rebuilt = node;
  if (node.op() != Op::Axis && !node.operands().empty()) {
    Exprs operands;
    operands.reserve(node.operands().size());
    for (const Expr& operand : node.operands()) operands.push_back(rebuild(operand, done, rule));
    if (operands != node.operands()) rebuilt = withOperands(node, std::move(operands));
  }
  return done[&node.node()] = rule(node, rebuilt);
}

}  // namespace

void forEachNode(std::span<const Expr> roots, const std::function<void(const Expr&)>& visitor) {
  WalkMemory memory;
  std::pmr::unordered_set<const ExprNode*> seen(memory.resource());
  for (const Expr& root : roots) visit(root, seen, visitor);
}

void forEachNode(const Expr& root, const std::function<void(const Expr&)>& visitor) {
  forEachNode(std::span(&root, 1), visitor);
}

Exprs collect(const Expr& root, Op op) {
  Exprs found;
  forEachNode(root, [&](const Expr& node) {
    if (node.op() == op) found.push_back(node);
  });
  return found;
}

bool contains(const Expr& root, const Expr& part) { return containsAny(root, std::span(&part, 1)); }

bool containsAny(const Expr& root, std::span<const Expr> parts) {
  bool found = false;
  forEachNode(root, [&](const Expr& node) { found |= std::ranges::count(parts, node) > 0; });
  return found;
}

Expr rewrite(const Expr& root, const std::function<Expr(const Expr&)>& rule) {
  WalkMemory memory;
  Rewritten done(memory.resource());
  return rebuild(root, done, [&](const Expr& node, const Expr& rebuilt) {
    // A node may simplify to a part of an operand, which the rule has already had.
    const auto holdsIt = [&](const Expr& it) { return contains(done.at(&it.node()), rebuilt); };
    const auto isKept = [&](const Expr& now, const Expr& it) { return now == done.at(&it.node()); };
    const bool collapsed = rebuilt != node &&
                           !std::ranges::equal(rebuilt.operands(), node.operands(), isKept) &&
                           std::ranges::any_of(node.operands(), holdsIt);
    return collapsed ? rebuilt : rule(rebuilt);
  });
}

Expr rewrite(const Expr& root, const std::function<Expr(const Expr&, const Expr&)>& rule) {
  WalkMemory memory;
  Rewritten done(memory.resource());
  return rebuild(root, done, rule);
}

Expr substitute(const Expr& root, const Exprs& from, const Exprs& to) {
  SMALTI_CHECK(from.size() == to.size());
  WalkMemory memory;
  Rewritten done(memory.resource());
  for (size_t position = 0; position < from.size(); ++position) {
    done.emplace(&from[position].node(), to[position]);
  }
  return rebuild(root, done, [](const Expr&, const Expr& rebuilt) { return rebuilt; });
}

Expr guard(const Expr& root, const Expr& condition) {
  if (isTrue(condition)) return root;
  return rewrite(root, [&](const Expr& node) {
    const bool divides = node.op() == Op::Divide || node.op() == Op::Remainder;
    if (divides && isInteger(node.type()) && node.operand(1).integer().value_or(0) == 0) {
      return apply(node.op(), {node.operand(0), where(condition, node.operand(1), 1)});
    }
    if (node.op() != Op::Load && node.op() != Op::CheckedIndex) return node;
    Exprs operands = node.operands();
    operands.back() = operands.back() & condition;
    return withOperands(node, std::move(operands));
  });
}

Expr guardedWhere(const Expr& condition, const Expr& ifTrue, const Expr& ifFalse) {
  return where(condition, guard(ifTrue, condition), guard(ifFalse, !condition));
}

}  // namespace smalti::internal::inline ops
