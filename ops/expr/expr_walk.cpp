#include "ops/expr/expr_walk.h"

#include <algorithm>
#include <variant>

#include "ops/expr/expr_node.h"
#include "ops/expr/walk_memory.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

/// What one walk has made of each node, with linear probing.
template <class Value>
class NodeMap {
 public:
  const Value* find(const Expr& node) {
    const Entry& entry = entryOf(&node.node());
    return entry.node ? &entry.value : nullptr;
  }

  /// False, and no change, if it has the node already.
  bool add(const Expr& node, Value value = {}) {
    if (2 * count_ == entries_.size()) grow();
    Entry& entry = entryOf(&node.node());
    if (entry.node) return false;
    entry = {&node.node(), std::move(value)};
    ++count_;
    return true;
  }

 private:
  struct Entry {
    const ExprNode* node = nullptr;
    [[no_unique_address]] Value value;
  };

  Entry& entryOf(const ExprNode* node) {
    for (size_t place = node->hash;; ++place) {
      Entry& entry = entries_[place & (entries_.size() - 1)];
      if (entry.node == node || !entry.node) return entry;
    }
  }

  void grow() {
    std::pmr::vector<Entry> others(4 * entries_.size(), memory_.resource());
    entries_.swap(others);
    for (Entry& entry : others) {
      if (entry.node) entryOf(entry.node) = std::move(entry);
    }
  }

  WalkMemory memory_;
  std::pmr::vector<Entry> entries_{32, memory_.resource()};  ///< A power of two
  size_t count_ = 0;
};

using Seen = NodeMap<std::monostate>;
using Rewritten = NodeMap<Expr>;

constexpr auto everyNode = [](const ExprNode&) { return true; };

/// A test that is false only for nodes in which none of `parts` occurs.
auto mayContain(std::span<const Expr> parts) {
  return [parts](const ExprNode& node) {
    return std::ranges::any_of(parts, [&](const Expr& part) {
      return part.defined() && (part.node().leaves & ~node.leaves) == 0 &&
             (part.node().ops & ~node.ops) == 0;
    });
  };
}

/// These two pass by whatever they are told not to `enter`.
template <class Enter, class Visitor>
void visit(const Expr& expr, Seen& seen, const Enter& enter, const Visitor& visitor) {
  const ExprNode& node = expr.node();
  if (!enter(node) || !seen.add(expr)) return;
  if (node.op != Op::Axis) {
    for (const Expr& operand : node.operands) visit(operand, seen, enter, visitor);
  }
  visitor(expr);
}

template <class Enter, class Rule>
Expr rebuild(const Expr& expr, Rewritten& done, const Enter& enter, const Rule& rule) {
  const ExprNode& node = expr.node();
  if (!enter(node)) return expr;
  if (const Expr* known = done.find(expr)) return *known;
  Exprs operands;
  if (node.op != Op::Axis) {
    operands.reserve(node.operands.size());
    for (const Expr& operand : node.operands)
      operands.push_back(rebuild(operand, done, enter, rule));
  }
  const bool changed = !operands.empty() && operands != node.operands;
  Expr result = changed ? rule(expr, withOperands(expr, std::move(operands))) : rule(expr, expr);
  done.add(expr, result);
  return result;
}

}  // namespace

void forEachNode(std::span<const Expr> roots, const std::function<void(const Expr&)>& visitor) {
  Seen seen;
  for (const Expr& root : roots) visit(root, seen, everyNode, visitor);
}

void forEachNode(const Expr& root, const std::function<void(const Expr&)>& visitor) {
  forEachNode(std::span(&root, 1), visitor);
}

Exprs collect(const Expr& root, Op op) {
  Exprs found;
  Seen seen;
  const auto hasIt = [op](const ExprNode& node) { return (node.ops & bitOf(op)) != 0; };
  visit(root, seen, hasIt, [&](const Expr& node) {
    if (node.op() == op) found.push_back(node);
  });
  return found;
}

bool contains(const Expr& root, const Expr& part) { return containsAny(root, std::span(&part, 1)); }

bool containsAny(const Expr& root, std::span<const Expr> parts) {
  const auto mayHaveOne = mayContain(parts);
  if (!mayHaveOne(root.node())) return false;
  bool found = false;
  Seen seen;
  visit(
      root, seen, [&](const ExprNode& node) { return !found && mayHaveOne(node); },
      [&](const Expr& node) { found |= std::ranges::count(parts, node) > 0; });
  return found;
}

Expr rewrite(const Expr& root, const std::function<Expr(const Expr&)>& rule) {
  Rewritten done;
  return rebuild(root, done, everyNode, [&](const Expr& node, const Expr& rebuilt) {
    // A node may simplify to a part of an operand, which the rule has already had.
    const auto holdsIt = [&](const Expr& it) { return contains(*done.find(it), rebuilt); };
    const auto isKept = [&](const Expr& now, const Expr& it) { return now == *done.find(it); };
    const bool collapsed = rebuilt != node &&
                           !std::ranges::equal(rebuilt.operands(), node.operands(), isKept) &&
                           std::ranges::any_of(node.operands(), holdsIt);
    return collapsed ? rebuilt : rule(rebuilt);
  });
}

Expr rewrite(const Expr& root, const std::function<Expr(const Expr&, const Expr&)>& rule) {
  Rewritten done;
  return rebuild(root, done, everyNode, rule);
}

Expr substitute(const Expr& root, const Exprs& from, const Exprs& to) {
  SMALTI_CHECK(from.size() == to.size());
  // One test for them all, so that the time does not grow with their number.
  uint64_t leaves = 0;
  bool allHaveLeaves = true;
  Rewritten done;
  for (size_t position = 0; position < from.size(); ++position) {
    if (!from[position].defined()) continue;
    done.add(from[position], to[position]);
    leaves |= from[position].node().leaves;
    allHaveLeaves &= from[position].node().leaves != 0;
  }
  return rebuild(
      root, done,
      [&](const ExprNode& node) { return !allHaveLeaves || (node.leaves & leaves) != 0; },
      [](const Expr&, const Expr& rebuilt) { return rebuilt; });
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
