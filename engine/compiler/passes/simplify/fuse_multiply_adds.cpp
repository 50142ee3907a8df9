// Left to LLVM, m = x * c would be rounded for one reader and fused into another's subtraction, and
// m - max(m) could be positive. So every multiply-add of a model is chosen here, once: a kernel may
// compute a value again in each of its loops, and still gets the same bits.

#include <unordered_map>
#include <unordered_set>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

class Fuser {
 public:
  Fuser(const Graph& graph, const Definition& definition) : graph_(graph) {
    Exprs bodies;
    forEachBody(definition, [&](const Expr& body) { ++uses_[bodies.emplace_back(body)]; });
    // It stands in for the score, and so is no second reader of the score's product.
    if (const auto* it = std::get_if<Attention>(&definition); it && it->ranges)
      --uses_[it->ranges->plainScore];
    forEachNode(bodies, [&](const Expr& node) {
      if (node.op() == Op::Exact) fenced_.insert(node.operand(0));
      if (node.op() == Op::Load || node.op() == Op::Variable) ofData_.insert(node);
      for (const Expr& operand : node.operands()) {
        ++uses_[operand];
        if (ofData_.contains(operand)) ofData_.insert(node);
      }
    });
  }

  Expr operator()(const Expr& node, const Expr& rebuilt) const {
    const bool subtracts = node.op() == Op::Subtract;
    if ((node.op() != Op::Add && !subtracts) || !isFloat(node.type()) || fenced_.contains(node) ||
        rebuilt.op() != node.op()) {
      return rebuilt;
    }
    // Two equal products must cancel, so neither is spared its rounding.
    if (subtracts && isProduct(node.operand(0)) && isProduct(node.operand(1))) return rebuilt;
    for (const int side : {0, 1}) {
      const Expr &product = rebuilt.operand(side), &other = rebuilt.operand(1 - side);
      if (product.op() != Op::Multiply || !isPrivateProduct(node.operand(side))) continue;
      const Expr &left = product.operand(0), &right = product.operand(1);
      if (!subtracts) return multiplyAdd(left, right, other);
      return side == 0 ? multiplyAdd(left, right, -other) : multiplyAdd(left, -right, other);
    }
    return rebuilt;
  }

 private:
  bool isProduct(const Expr& node) const {
    if (node.op() == Op::Exact || node.op() == Op::Narrow) return isProduct(node.operand(0));
    const auto* map =
        node.op() == Op::Load ? std::get_if<Map>(&graph_[node.id()].definition) : nullptr;
    return (map ? map->body : node).op() == Op::Multiply;
  }

  /// A product of sizes and positions is not: simplify copies it into any number of readers.
  bool isPrivateProduct(const Expr& node) const {
    return node.op() == Op::Multiply && uses_.at(node) == 1 && ofData_.contains(node);
  }

  const Graph& graph_;
  std::unordered_map<Expr, int> uses_;
  std::unordered_set<Expr> fenced_, ofData_;
};

}  // namespace

void fuseMultiplyAdds(Graph& graph) {
  for (Value& value : graph.values) {
    if (value.numerics.exact) continue;
    const Fuser fuser(graph, value.definition);
    forEachBody(value.definition, [&](Expr& body) {
      if (!overConstants(graph, body)) body = rewrite(body, std::cref(fuser));
    });
  }
}

}  // namespace smalti::internal::engine
