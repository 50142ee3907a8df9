#include "importers/onnx/operators/operator_table.h"

#include <unordered_map>

#include "ops/library/operators.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::importers {
namespace {

/// A balanced tree, so that thousands of inputs make no deep expression.
Expr applyToAll(Op op, std::span<const Expr> operands) {
  if (operands.size() == 1) return operands[0];
  const size_t half = (operands.size() + 1) / 2;
  return apply(op, {applyToAll(op, operands.first(half)), applyToAll(op, operands.subspan(half))});
}

}  // namespace

const Row* findRow(std::string_view name) {
  static const auto rows = [] {
    std::unordered_map<std::string_view, const Row*> byName;
    for (const auto table :
         {elementwiseRows(), tensorRows(), networkRows(), attentionRows(), recurrentRows()}) {
      for (const Row& row : table) byName.emplace(row.name, &row);
    }
    return byName;
  }();
  const auto found = rows.find(name);
  return found == rows.end() ? nullptr : found->second;
}

Arrays applyRow(const Row& row, const Node& node) {
  const auto each = [&](const std::function<Expr(const Exprs&)>& function) {
    return Arrays{elementwise(node.inputs, function)};
  };
  return std::visit(
      Overloaded{
          [&](Op op) {
            return each([=](const Exprs& x) {
              return op >= Op::Negate || op == Op::Not ? apply(op, x) : applyToAll(op, x);
            });
          },
          [&](UnaryRule rule) { return each([=](const Exprs& x) { return rule(x[0]); }); },
          [&](ScalarRule rule) { return each([&](const Exprs& x) { return rule(node, x); }); },
          [&](ArrayRule rule) { return Arrays{rule(node)}; },
          [&](ArraysRule rule) { return rule(node); },
          [&](auto) -> Arrays { internalError("{} is expanded, not applied", row.name); },
      },
      row.rule);
}

}  // namespace smalti::internal::importers
