#include "ops/expr/expr_queries.h"

#include <algorithm>
#include <cmath>

#include "ops/expr/expr_node.h"

namespace smalti::internal::inline ops {

bool anyNode(const Expr& root, const std::function<bool(const Expr&)>& test) {
  bool found = false;
  forEachNode(root, [&](const Expr& node) { found = found || test(node); });
  return found;
}

Exprs joined(std::initializer_list<Exprs> lists) {
  Exprs all;
  for (const Exprs& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

Exprs varying(const Exprs& axes) {
  Exprs kept = axes;
  std::erase_if(kept, [](const Expr& position) { return position.extent().integer() == 1; });
  return kept;
}

Exprs asIndices(const Exprs& axes) {
  return mapped(axes, [](const Expr& position) {
    return position.extent().integer() == 1 ? Expr(0) : position;
  });
}

Exprs indicesOf(const Expr& load) { return {load.indices().begin(), load.indices().end()}; }

Expr zeroOf(ElementType type) { return integerConstant(type, 0); }

bool has(const Expr& root, Op op) { return (root.node().ops & bitOf(op)) != 0; }

Expr countOf(const Exprs& axes) { return product(extentsOf(axes)); }

double typicalCount(const Exprs& axes) { return typicalSize(countOf(axes)); }

Expr flat(const Exprs& axes) { return flatten(asIndices(axes), extentsOf(axes)); }

double typicalSize(const Expr& index) {
  constexpr int64_t typicalSymbol = 64;
  const Exprs& operands = index.operands();
  switch (index.op()) {
    case Op::Constant: return std::abs(static_cast<double>(index.integer().value_or(0)));
    case Op::Symbol: return std::clamp(typicalSymbol, index.bounds().low, index.bounds().high);
    case Op::Axis: return typicalSize(index.extent());
    case Op::FloorDivide: return typicalSize(operands[0]) / std::max(1.0, typicalSize(operands[1]));
    case Op::Minimum: return std::min(typicalSize(operands[0]), typicalSize(operands[1]));
    case Op::Maximum: return std::max(typicalSize(operands[0]), typicalSize(operands[1]));
    case Op::Select: return std::max(typicalSize(operands[1]), typicalSize(operands[2]));
    case Op::Modulo:
    case Op::CheckedIndex: return typicalSize(operands[1]);
    case Op::Add:
    case Op::Multiply: {
      const bool adds = index.op() == Op::Add;
      double size = adds ? 0 : 1;
      for (const Expr& operand : operands) {
        size = adds ? size + typicalSize(operand) : size * typicalSize(operand);
      }
      return size;
    }
    default: return static_cast<double>(Bounds::unbounded);
  }
}

bool isPlainLoad(const Expr& expr) {
  return expr.op() == Op::Load && isTrue(expr.mask()) && !anyNode(expr, [&](const Expr& node) {
           return node != expr && (node.op() == Op::Load || node.op() == Op::CheckedIndex);
         });
}

Expr replaceLoads(const Expr& root, const std::function<Expr(const Expr&)>& rule) {
  return rewrite(root, [&](const Expr& node, const Expr& rebuilt) {
    return node.op() == Op::Load && rebuilt.op() == Op::Load ? rule(rebuilt) : rebuilt;
  });
}

Exprs nodesOf(const Exprs& roots, Op op) {
  Exprs found;
  forEachNode(roots, [&](const Expr& node) {
    if (node.op() == op) found.push_back(node);
  });
  return found;
}

Exprs axesIn(const Exprs& roots, Exprs axes) {
  const Exprs present = nodesOf(roots, Op::Axis);
  std::erase_if(axes, [&](const Expr& it) { return std::ranges::count(present, it) == 0; });
  return axes;
}

Expr isInside(std::span<const Expr> indices, const Shape& shape) {
  Expr inside = boolean(true);
  for (size_t dimension = 0; dimension < shape.size(); ++dimension) {
    inside = inside & (indices[dimension] >= 0) & (indices[dimension] < shape[dimension]);
  }
  return inside;
}

}  // namespace smalti::internal::inline ops
