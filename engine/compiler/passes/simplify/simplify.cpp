#include <cstring>
#include <unordered_map>

#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

/// A longer chain of views that does not simplify is cut by a copy.
constexpr double largestView = 400;
constexpr double largestPattern = 64;

Expr literalAt(const Tensor& tensor, int64_t position) {
  return isFloat(tensor.type()) ? realConstant(tensor.type(), tensor.realAt(position))
                                : integerConstant(tensor.type(), tensor.integerAt(position));
}

bool isUniform(const Tensor& tensor) {
  const int step = bytesOf(tensor.type());
  return tensor.elements() > 0 &&
         std::memcmp(tensor.data(), tensor.data() + step, tensor.bytes() - step) == 0;
}

/// Everything that determines a computed value.
Exprs fingerprintOf(const Value& value) {
  const Definition& definition = value.definition;
  Exprs print{static_cast<int>(value.type), definition.index(), value.shape.size()};
  const auto add = [&](const Exprs& items) {
    print.emplace_back(items.size());
    print.insert(print.end(), items.begin(), items.end());
  };
  add({boolean(value.numerics.exact), boolean(value.numerics.wide),
       boolean(value.numerics.roundsToBytes)});
  add(value.shape);
  add(innerAxesOf(definition));
  forEachBody(definition, [&](const Expr& body) { print.push_back(body); });
  if (const auto* reduce = std::get_if<Reduce>(&definition)) {
    add({static_cast<int>(reduce->combiner)});
  } else if (const auto* conv = std::get_if<Conv>(&definition)) {
    for (const Window& window : conv->windows)
      add({window.stride, window.dilation, window.padding});
  } else if (const auto* it = std::get_if<Attention>(&definition)) {
    add({it->query, it->feature, boolean(it->zeroUndefinedRows)});
  } else if (const auto* scan = std::get_if<Scan>(&definition)) {
    add({static_cast<int>(scan->combiner), scan->along});
  } else if (const auto* scatter = std::get_if<Scatter>(&definition)) {
    add({scatter->combiner ? static_cast<int>(*scatter->combiner) : -1, scatter->batch.size(),
         scatter->slice.size()});
  }
  return print;
}

struct HashOfExprs {
  size_t operator()(const Exprs& items) const {
    uint64_t hash = 0;
    for (const Expr& item : items) hash = hash * 0x100000001b3 + item.hash();
    return hash;
  }
};

class Simplifier {
 public:
  explicit Simplifier(Graph& graph) : graph_(graph), free_(graph.values.size()) {}

  void run() {
    for (ValueId id = 0, end = graph_.values.size(); id < end; ++id) {
      if (is<Input>(graph_[id]) || isRoll(graph_[id])) continue;
      forEachBody(graph_[id].definition, [&](Expr& body) { body = simplified(body); });
      replaceIfTrivial(graph_[id]);
      if (is<Constant>(graph_[id]) || isOpaque(graph_[id])) continue;
      if (!isFree(graph_[id]) && !shrink(id)) {
        const ValueId first = firstEqual(id);
        if (first != id) graph_[id].definition = Map{graph_.at(first, axesOf(graph_[id].shape))};
      }
      free_[id] = isFree(graph_[id]);
    }
  }

 private:
  /// Whether a value costs no more to compute in each reader than to load.
  bool isFree(const Value& value) const {
    const auto* map = std::get_if<Map>(&value.definition);
    if (!map) return false;
    if (isPlainLoad(map->body)) {
      const bool rounds =
          value.type != computeType(value.type) && value.type != graph_[map->body.id()].type;
      return !rounds && treeSize(map->body) <= largestView;
    }
    return !has(map->body, Op::Load) && isCheap(map->body) && treeSize(map->body) <= largestPattern;
  }

  Expr simplified(const Expr& body) const {
    return replaceLoads(body, [&](const Expr& load) {
      const Expr element = elementAt(load);
      return element.defined() && keepsChecks(load, element) ? element : load;
    });
  }

  /// What `load` reads, if that is no harder to compute.
  Expr elementAt(const Expr& load) const {
    const Value& source = graph_[load.id()];
    if (elementsOf(source).integer() == 0) return zeroOf(load.type());
    if (load.id() < free_.size() && free_[load.id()]) {
      const Expr element = inlineLoad(graph_, load);
      return element.op() == Op::Load || element.op() == Op::Constant ? element
                                                                      : asStored(source, element);
    }
    const auto* constant = std::get_if<Constant>(&source.definition);
    if (!constant || !isTrue(load.mask())) return {};
    const auto offset = flatten(load.indices(), source.shape).integer();
    const bool inside = offset && *offset >= 0 && *offset < constant->tensor.elements();
    return inside ? literalAt(constant->tensor, *offset) : Expr();
  }

  /// Uniform constants, empty values and reductions over nothing become Maps.
  static void replaceIfTrivial(Value& value) {
    const bool overNothing = countOf(innerAxesOf(value.definition)).integer() == 0;
    const auto* constant = std::get_if<Constant>(&value.definition);
    if (elementsOf(value).integer() == 0 || (overNothing && is<Attention>(value))) {
      value.definition = Map{zeroOf(value.type)};
    } else if (constant && isUniform(constant->tensor)) {
      value.definition = Map{literalAt(constant->tensor, 0)};
    } else if (overNothing && is<Reduce>(value)) {
      value.definition = Map{identityOf(std::get<Reduce>(value.definition).combiner, value.type)};
    } else if (overNothing && (is<Contract>(value) || is<Conv>(value))) {
      value.definition = Map{*matmulPartsOf(value.definition)->bias};
    }
  }

  /// Makes a Map that ignores some of its axes a broadcast of a smaller one.
  bool shrink(ValueId id) {
    if (!is<Map>(graph_[id])) return false;
    const Expr& body = std::get<Map>(graph_[id].definition).body;
    Shape shape = graph_[id].shape;
    Exprs indices = axesOf(shape);
    for (size_t dimension = 0; dimension < shape.size(); ++dimension) {
      if (contains(body, indices[dimension])) continue;
      shape[dimension] = 1;
      indices[dimension] = 0;
    }
    if (shape == graph_[id].shape) return false;
    Value smaller = graph_[id];
    smaller.shape = shape;
    const ValueId first = firstEqual(graph_.add(std::move(smaller)));
    graph_[id].definition = Map{graph_.at(first, indices)};
    return true;
  }

  ValueId firstEqual(ValueId id) {
    return firstWithPrint_.try_emplace(fingerprintOf(graph_[id]), id).first->second;
  }

  Graph& graph_;
  std::vector<bool> free_;
  std::unordered_map<Exprs, ValueId, HashOfExprs> firstWithPrint_;
};

}  // namespace

void simplify(Graph& graph) { Simplifier(graph).run(); }

}  // namespace smalti::internal::engine
