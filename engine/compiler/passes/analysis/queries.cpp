#include "engine/compiler/passes/analysis/queries.h"

#include <algorithm>
#include <unordered_map>

#include "ops/expr/float8.h"
#include "ops/expr/walk_memory.h"
#include "ops/graph/routine.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

struct Size {
  size_t nodes = 0;
  double tree = 0;
  double indexTree = 0;  ///< Of the largest Index, which costs far more to simplify
};

constexpr Size limit{.nodes = 400, .tree = 20000, .indexTree = 400};

Size measure(const Expr& root) {
  Size size;
  WalkMemory memory;
  std::pmr::unordered_map<const ExprNode*, double> trees(memory.resource());
  forEachNode(root, [&](const Expr& node) {
    size.tree = 1;
    if (node.op() != Op::Axis) {
      for (const Expr& operand : node.operands()) size.tree += trees[&operand.node()];
    }
    trees[&node.node()] = size.tree;
    if (node.type() == ElementType::Index) size.indexTree = std::max(size.indexTree, size.tree);
  });
  size.nodes = trees.size();
  return size;
}

}  // namespace

bool isMatmul(const Value& value) {
  return is<Contract>(value) || is<Conv>(value) || is<Attention>(value);
}

Exprs factorsOf(const Definition& definition) {
  if (const auto* it = std::get_if<Contract>(&definition)) return {it->left, it->right};
  if (const auto* it = std::get_if<Conv>(&definition)) return {it->input, it->weight};
  if (const auto* it = std::get_if<Attention>(&definition))
    return {it->queries, it->keys, it->values};
  Exprs weights;
  if (const auto* it = std::get_if<RoutineCall>(&definition); it && it->isBuiltIn()) {
    forEachStep(it->routine().body, [&](const Routine::Step& step) {
      const auto* fold = std::get_if<Routine::Fold>(&step.kind());
      if (!fold || fold->value.op() != Op::Multiply) return;
      for (const Expr& factor : fold->value.operands()) {
        if (!has(factor, Op::Variable)) weights.push_back(factor);
      }
    });
  }
  return weights;
}

std::optional<MatmulParts> matmulPartsOf(Definition& definition) {
  if (auto* it = std::get_if<Contract>(&definition)) {
    return MatmulParts{&it->left, &it->right, &it->bias, it->n, it->m, it->k};
  }
  auto* conv = std::get_if<Conv>(&definition);
  if (!conv) return std::nullopt;
  return MatmulParts{&conv->input,  &conv->weight, &conv->bias,      {conv->feature},
                     {conv->batch}, conv->depth(), conv->groups != 1};
}

Expr reducedTermOf(const Graph& graph, const Expr& load, Combiner combiner, const Expr& position) {
  if (!isPlainLoad(load)) return {};
  const Value& value = graph[load.id()];
  const auto* reduce = std::get_if<Reduce>(&value.definition);
  if (!reduce || reduce->combiner != combiner ||
      extentsOf(reduce->inner) != Exprs{position.extent()})
    return {};
  return substitute(reduce->body, joined({axesOf(value.shape), reduce->inner}),
                    joined({indicesOf(load), asIndices({position})}));
}

bool isOpaque(const Value& value) { return is<RoutineCall>(value); }

bool takesEpilogue(const Value& value) {
  const auto* call = std::get_if<RoutineCall>(&value.definition);
  return call == nullptr || (!call->isBuiltIn() && call->callee->outputs.size() == 1);
}

bool readsMatmul(const Graph& graph, const Value& value) {
  return std::ranges::any_of(operandsOf(value.definition),
                             [&](ValueId id) { return isMatmul(graph[id]); });
}

std::optional<ElementType> byteOperandOf(const Value& value) {
  const auto* contract = std::get_if<Contract>(&value.definition);
  const auto* conv = std::get_if<Conv>(&value.definition);
  if (!contract && !conv) return std::nullopt;
  const ElementType type = (contract ? contract->left : conv->input).type();
  return type != computeType(value.type) ? std::optional(type) : std::nullopt;
}

bool isCentredByte(const Expr& value) {
  using enum ElementType;
  const auto isByte = [](const Expr& it) {
    return it.op() == Op::Cast && it.type() == Int32 &&
           (it.operand(0).type() == Int8 || it.operand(0).type() == UInt8);
  };
  if (value.op() != Op::Subtract) return isByte(value);
  const Expr& zero = value.operand(1);
  if (!isByte(value.operand(0))) return false;
  const ElementType type = value.operand(0).operand(0).type();
  if (zero.integer()) return cast(cast(zero, type), Int32) == zero;
  return isByte(zero) && zero.operand(0).type() == type;
}

bool quantises(const Value& value) {
  const auto* map = std::get_if<Map>(&value.definition);
  if (!map || (value.type != ElementType::Int8 && value.type != ElementType::UInt8)) return false;
  const Expr& body = map->body;
  return (body.op() == Op::Cast && isFloat(body.operand(0).type())) || realOfCode(body).defined();
}

bool dequantises(const Graph& graph, const Value& value) {
  const auto* map = std::get_if<Map>(&value.definition);
  if (!map || !isFloat(value.type)) return false;
  const Expr& body = map->body;
  const bool scales = body.op() == Op::Multiply && overConstants(graph, body.operand(1));
  const Expr& steps = scales ? body.operand(0) : body;
  if (const Expr code = codeOfReal(steps); code.defined()) return code.op() == Op::Load;
  const Expr bytes = largestLoad(graph, body);
  return scales && bytes.defined() && isInteger(bytes.type()) && bytesOf(bytes.type()) == 1 &&
         steps.op() == Op::Cast && isCentredByte(steps.operand(0));
}

bool hasFloatWeights(const Graph& graph, const Expr& root) {
  const auto isCode = [](const Expr& it) { return it.op() == Op::Load && !isFloat(it.type()); };
  return overConstants(graph, root) && !anyNode(root, isCode);
}

std::function<Tensor(int)> constantsOf(const Graph& graph) {
  return [&graph](int id) { return std::get<Constant>(graph[id].definition).tensor; };
}

Expr elementsOf(const Value& value) { return product(value.shape); }

std::string labelOf(const Graph& graph, ValueId id) {
  const std::vector<std::string>& origins = graph[id].origins;
  if (origins.empty()) return fmt::format("%{}", id);
  // A matmul takes in what follows it, and any other value what precedes it.
  return isMatmul(graph[id]) ? origins.front() : origins.back();
}

void addOrigins(Value& value, const std::vector<std::string>& origins) {
  for (const std::string& origin : origins) {
    if (value.origins.empty() || value.origins.back() != origin) value.origins.push_back(origin);
  }
}

Readers readersOf(const Graph& graph) {
  Readers readers(graph.values.size());
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    for (const ValueId operand : operandsOf(graph[id].definition)) readers[operand].push_back(id);
  }
  for (const Port& port : graph.outputs) readers[port.value].push_back(outputPort);
  return readers;
}

double treeSize(const Expr& root) { return measure(root).tree; }

bool isManageable(const Expr& root) {
  const Size size = measure(root);
  return size.nodes <= limit.nodes && size.tree <= limit.tree && size.indexTree <= limit.indexTree;
}

bool isCheap(const Expr& root) {
  return !anyNode(root, [](const Expr& node) {
    const Op op = node.op();
    return op >= Op::Sqrt || op == Op::Power || op == Op::Divide || op == Op::Remainder;
  });
}

bool overConstants(const Graph& graph, const Expr& root) {
  return !anyNode(root, [&](const Expr& node) {
    return node.op() == Op::Load && !is<Constant>(graph[node.id()]);
  });
}

bool isStatic(const Expr& root) {
  return !anyNode(root, [](const Expr& node) {
    return node.op() == Op::Symbol || (node.op() == Op::Axis && !node.extent().integer());
  });
}

bool isRoll(const Value& value) {
  const auto* map = std::get_if<Map>(&value.definition);
  if (!map || map->body.op() != Op::Load || map->body.indices().size() != value.shape.size()) {
    return false;
  }
  const Exprs axes = asIndices(axesOf(value.shape));
  int rotated = 0;
  for (size_t dimension = 0; dimension < axes.size(); ++dimension) {
    const Expr& index = map->body.indices()[dimension];
    if (index == axes[dimension]) continue;
    if (index.op() != Op::Modulo || index.operand(1) != value.shape[dimension] ||
        !(index.operand(0) - axes[dimension]).integer()) {
      return false;
    }
    ++rotated;
  }
  return rotated > 0;
}

Expr largestLoad(const Graph& graph, const Expr& root) {
  Expr largest;
  // Of two equals the later value wins: its layout was chosen, where an input's was given.
  std::pair<double, ValueId> best{-1, 0};
  for (const Expr& candidate : collect(root, Op::Load)) {
    const Value& value = graph[candidate.id()];
    const std::pair<double, ValueId> rank{typicalSize(elementsOf(value)), candidate.id()};
    if (is<Constant>(value) || rank <= best) continue;
    best = rank;
    largest = candidate;
  }
  return largest;
}

Contract asContract(const Graph& graph, const Conv& conv) {
  // The depth runs in the order in which the input will lie in memory.
  const bool channelsFirst = readsAnInput(graph, conv);
  Exprs summed = varying(mapped(conv.windows, &Window::tap));
  summed.insert(channelsFirst ? summed.begin() : summed.end(), conv.groupChannel);

  Contract contract{.m = {conv.batch}, .n = {conv.feature}, .bias = conv.bias};
  Exprs inputs{conv.channel};
  Exprs positions{conv.groupChannel};
  for (const Window& window : conv.windows) {
    contract.m.push_back(window.output);
    inputs.push_back(window.input);
    positions.push_back(window.output * window.stride + window.tap);
  }
  contract.k = axesOf(extentsOf(summed), 2 + conv.windows.size());
  contract.left = substitute(substitute(conv.input, inputs, positions), summed, contract.k);
  contract.right = substitute(conv.weight, summed, contract.k);
  return contract;
}

bool readsAnInput(const Graph& graph, const Conv& conv) {
  const Expr source = largestLoad(graph, conv.input);
  return source.defined() && is<Input>(graph[source.id()]);
}

bool keepsChecks(const Expr& load, const Expr& element) {
  return collect(element, Op::CheckedIndex).size() >= collect(load, Op::CheckedIndex).size();
}

}  // namespace smalti::internal::engine
