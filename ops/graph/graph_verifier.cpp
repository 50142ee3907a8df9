#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "ops/expr/expr_queries.h"
#include "ops/graph/graph.h"
#include "ops/graph/routine.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

void expect(bool holds, std::string_view complaint) {
  if (!holds) internalError("{}", complaint);
}

bool has(const Exprs& list, const Expr& item) { return std::ranges::count(list, item) > 0; }

void checkOverSymbols(const Expr& expr, ElementType type, const Exprs& symbols) {
  expect(expr.defined() && expr.type() == type, "a size or a condition has the wrong type");
  forEachNode(expr, [&](const Expr& node) {
    const Op op = node.op();
    if (op == Op::Axis || op == Op::Variable || op == Op::Load ||
        (op == Op::Symbol && !has(symbols, node))) {
      internalError("{} is not over the inputs' symbols alone", toString(expr));
    }
  });
}

class ValueChecker {
 public:
  ValueChecker(const Graph& graph, ValueId id, const Exprs& symbols)
      : graph_(graph), id_(id), value_(graph[id]), symbols_(symbols) {}

  void run() {
    expect(value_.type != ElementType::Index, "no tensor has the type index");
    for (const Expr& size : value_.shape) checkOverSymbols(size, ElementType::Index, symbols_);
    std::vector<int> dimensions(value_.shape.size());
    std::iota(dimensions.begin(), dimensions.end(), 0);
    expect(value_.layout.empty() || std::ranges::is_permutation(dimensions, value_.layout),
           "the layout is not a permutation of the dimensions");
    axes_ = axesOf(value_.shape);
    std::visit([this](const auto& definition) { check(definition); }, value_.definition);
  }

 private:
  void check(const Input&) const {
    expect(std::ranges::count(graph_.inputs, id_, &Port::value) == 1,
           "an Input needs exactly one port");
  }

  void check(const Constant& constant) const {
    const std::vector<int64_t>& shape = constant.tensor.shape();
    expect(
        constant.tensor.type() == value_.type && Shape(shape.begin(), shape.end()) == value_.shape,
        "the tensor has another type or shape");
  }

  void check(const Map& map) const { checkBody("body", map.body, axes_); }

  void check(const Reduce& reduce) const {
    checkInner(reduce.inner);
    checkBody("body", reduce.body, joined({axes_, reduce.inner}));
  }

  void check(const Contract& product) const {
    checkCovers(joined({product.batch, product.m, product.n}));
    for (const Exprs* list : {&product.batch, &product.m, &product.n})
      expect(std::ranges::is_sorted(*list, {}, &Expr::id), "axes are out of order");
    checkInner(product.k);
    checkOperand("left", product.left, joined({product.batch, product.m, product.k}));
    checkOperand("right", product.right, joined({product.batch, product.n, product.k}));
    checkBody("bias", product.bias, product.n);
  }

  void check(const Conv& conv) const {
    const Exprs inputs = mapped(conv.windows, &Window::input);
    for (const Window& window : conv.windows) {
      expect(window.stride > 0 && window.dilation > 0, "a stride or dilation is not positive");
      checkOverSymbols(window.padding, ElementType::Index, symbols_);
    }
    expect(joined({{conv.batch, conv.feature}, mapped(conv.windows, &Window::output)}) == axes_,
           "the axes are not [batch, feature, windows...]");
    checkInner(joined({{conv.channel}, inputs, conv.depth()}));
    expect(conv.groups > 0 && conv.channel.extent() == conv.groupChannel.extent() * conv.groups &&
               knownMultiple(conv.feature.extent()) % conv.groups == 0,
           "the groups do not divide the channels and features");
    checkOperand("input", conv.input, joined({{conv.batch, conv.channel}, inputs}));
    checkOperand("weight", conv.weight, joined({{conv.feature}, conv.depth()}));
    checkBody("bias", conv.bias, {conv.feature});
  }

  void check(const Attention& it) const {
    checkCovers(joined({it.batch, {it.query, it.feature}}));
    checkInner({it.key, it.depth});
    expect(it.product.defined() && it.product.op() == Op::Variable, "product is not a Variable");
    checkOperand("queries", it.queries, joined({it.batch, {it.query, it.depth}}));
    checkOperand("keys", it.keys, joined({it.batch, {it.key, it.depth}}));
    checkBody("values", it.values, joined({it.batch, {it.key, it.feature}}));
    checkBody("score", it.score, joined({it.batch, {it.query, it.key, it.product}}));
    checkBody("hidden", cast(it.hidden, it.score.type()), joined({it.batch, {it.query}}));
    if (!it.ranges) return;
    const auto& [first, end, plainFirst, plainEnd, plainScore] = *it.ranges;
    for (const Expr& bound : {first, end, plainFirst, plainEnd})
      checkTyped("a key range", bound, ElementType::Int32, joined({it.batch, {it.query}}));
    checkBody("the plain score", plainScore, {it.product});
  }

  void check(const Scan& scan) const {
    expect(has(axes_, scan.along), "it is not along one of the value's axes");
    checkBody("body", scan.body, axes_);
  }

  void check(const Sort& sort) const {
    expect(value_.type == ElementType::Int32 && !axes_.empty(), "it is not rows of int32");
    checkInner({sort.candidate});
    checkTyped("key", sort.key, ElementType::UInt32,
               joined({{axes_.begin(), axes_.end() - 1}, {sort.candidate}}));
  }

  void check(const Scatter& it) const {
    expect(it.batch.size() + it.slice.size() <= axes_.size() &&
               std::equal(it.batch.begin(), it.batch.end(), axes_.begin()) &&
               std::equal(it.slice.rbegin(), it.slice.rend(), axes_.rbegin()),
           "the axes are not [batch..., places..., slice...]");
    checkInner({it.update});
    checkBody("initial", it.initial, axes_);
    checkTyped("place", it.place, ElementType::Index, joined({it.batch, {it.update}}));
    checkBody("element", it.element, joined({it.batch, {it.update}, it.slice}));
  }

  void check(const RoutineCall& call) {
    const Callee& callee = *call.callee;
    expect(call.isBuiltIn() ? value_.layout.empty()
                            : callee.outputs.at(call.output).shape == value_.shape,
           "the callee has another shape or layout");
    expect(callee.operands.size() == call.operands.size(), "the callee has other operands");
    for (size_t k = 0; k < callee.operands.size(); ++k) {
      checkTyped("an operand", call.operands[k], computeType(callee.operands[k].type),
                 axesOf(callee.operands[k].shape));
    }
    operands_ = callee.operands;
    for (const Routine& routine : callee.routines) {
      arrays_ = callee.outputs;
      if (call.isBuiltIn()) arrays_.push_back({value_.type, {product(value_.shape)}});
      for (const Routine::Array& local : routine.locals) {
        checkOverSymbols(product(local.shape), ElementType::Index, symbols_);
        arrays_.push_back(local);
      }
      checkSteps(routine.body, joined({routine.tasks, routine.axes}), call.isBuiltIn());
    }
  }

  void checkSteps(const Routine::Steps& steps, const Exprs& scope, bool phased) {
    for (const Routine::Step& step : steps) {
      const Routine::Range* range = rangeOf(step);
      const Exprs inner = range ? joined({scope, {range->axis}}) : scope;
      if (range) checkTyped("a count", range->count, ElementType::Index, scope);
      if (range && phased) checkOverSymbols(range->axis.extent(), ElementType::Index, symbols_);
      for (const Expr& part : readsOf(step)) checkTyped("a step", part, part.type(), inner);
      if (const auto* store = std::get_if<Routine::Store>(&step.kind())) {
        expect(isElement(store->element) && store->value.type() == store->element.type() &&
                   store->mask.type() == ElementType::Bool,
               "a store has no array, or the wrong type");
      }
      if (const Expr tile = tileOf(step); tile.defined()) tiles_.insert(tile);
      if (const Routine::Steps* body = bodyOf(step)) checkSteps(*body, inner, phased);
      if (const auto* phase = std::get_if<Routine::Phase>(&step.kind())) checkPhase(*phase);
    }
  }

  void checkPhase(const Routine::Phase& phase) {
    expect(!phase.body.empty(), "a phase is empty");
    const std::vector<const Routine::Fold*> folds = foldsOf(phase);
    for (const Routine::Fold* fold : folds) {
      expect(!contains(fold->range.count, phase.range.axis) &&
                 fold->range.count == folds[0]->range.count,
             "a Fold's count varies");
    }
    for (const Routine::Step& step : std::span(phase.body).subspan(folds.size()))
      expect(std::holds_alternative<Routine::Store>(step.kind()),
             "a phase is not Folds and Stores");
    tiles_.clear();
  }

  bool isElement(const Expr& node) const {
    if (node.op() != Op::Variable || node.id() >= arrays_.size()) return false;
    const auto& [type, shape] = arrays_[node.id()];
    return node.type() == computeType(type) && node.indices().size() == shape.size();
  }

  void checkCovers(const Exprs& axes) const {
    expect(std::ranges::is_permutation(axes, axes_),
           "each of the value's axes needs exactly one role");
  }

  void checkInner(const Exprs& inner) const {
    std::vector<int> ids;
    for (const Expr& position : inner) {
      expect(position.defined() && position.op() == Op::Axis, "an inner axis is not an Axis");
      expect(position.id() >= axes_.size() && !std::count(ids.begin(), ids.end(), position.id()),
             "an inner axis has the id of another axis");
      ids.push_back(position.id());
      checkOverSymbols(position.extent(), ElementType::Index, symbols_);
    }
  }

  void checkBody(std::string_view role, const Expr& body, const Exprs& scope) const {
    checkTyped(role, body, computeType(value_.type), scope);
  }

  void checkOperand(std::string_view role, const Expr& body, const Exprs& scope) const {
    using enum ElementType;
    // An Attention's scores are Float32 whatever its results are.
    const bool isAttention = std::holds_alternative<Attention>(value_.definition);
    const ElementType sums = isAttention ? computeType(value_.type) : value_.type;
    const bool isByte =
        body.defined() && ((body.type() == Int8 && sums == Int32) ||
                           (body.type() == UInt8 && (sums == Int32 || sums == Float32)));
    checkTyped(role, body, isByte ? body.type() : computeType(value_.type), scope);
  }

  void checkTyped(std::string_view role, const Expr& body, ElementType type,
                  const Exprs& scope) const {
    if (!body.defined()) internalError("{} is missing", role);
    if (body.type() != type) {
      internalError("{} is {}, in a value of {}", role, nameOf(body.type()), nameOf(value_.type));
    }
    forEachNode(body, [&](const Expr& node) {
      const bool isLocal = node.op() == Op::Axis || node.op() == Op::Variable;
      const auto isKnown = [&] {
        return has(scope, node) || tiles_.contains(node) || isElement(node);
      };
      if ((isLocal && !isKnown()) || (node.op() == Op::Symbol && !has(symbols_, node))) {
        internalError("{} may not use {}: {}", role, toString(node), toString(body));
      }
      if (node.op() == Op::Load) checkLoad(node);
    });
  }

  void checkLoad(const Expr& load) const {
    const size_t operand = load.id() - Routine::firstId;
    const bool isOperand = operand < operands_.size();
    if (!isOperand && (load.id() < 0 || load.id() >= id_))
      internalError("{} is not earlier", toString(load));
    const ElementType type = isOperand ? operands_[operand].type : graph_[load.id()].type;
    const Shape& shape = isOperand ? operands_[operand].shape : graph_[load.id()].shape;
    if (load.indices().size() != shape.size() || load.type() != computeType(type)) {
      internalError("{} of type {} reads {}{}", toString(load), nameOf(load.type()), nameOf(type),
                    toString(shape));
    }
  }

  const Graph& graph_;
  ValueId id_;
  const Value& value_;
  const Exprs& symbols_;
  Exprs axes_;
  /// What a routine's steps may use: its operands, its arrays, and the tiles written so far.
  std::vector<Routine::Array> operands_, arrays_;
  std::unordered_set<Expr> tiles_;
};

/// Checks the ports, and returns the symbols that the inputs bind.
Exprs checkPorts(const Graph& graph) {
  for (const auto* ports : {&graph.inputs, &graph.outputs}) {
    for (const Port& port : *ports) {
      if (port.value < 0 || port.value >= graph.values.size()) {
        internalError("port \"{}\" has no value", port.name);
      }
    }
  }
  Exprs symbols;
  for (const Port& port : graph.inputs) {
    if (!std::holds_alternative<Input>(graph[port.value].definition)) {
      internalError("input \"{}\" is not an Input", port.name);
    }
    for (const Expr& size : graph[port.value].shape) {
      if (size.op() == Op::Symbol) {
        symbols.push_back(size);
      } else if (!size.integer()) {
        internalError("input \"{}\" has the dimension {}", port.name, toString(size));
      }
    }
  }
  return symbols;
}

}  // namespace

void verify(const Graph& graph) {
  const Exprs symbols = checkPorts(graph);
  for (const Requirement& requirement : graph.requirements) {
    checkOverSymbols(requirement.condition, ElementType::Bool, symbols);
  }
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    try {
      ValueChecker(graph, id, symbols).run();
    } catch (const Error& error) {
      const std::vector<std::string>& origins = graph[id].origins;
      internalError("malformed graph: %{}{}: {}", id,
                    origins.empty() ? "" : " (" + origins.back() + ")", error.what());
    }
  }
}

}  // namespace smalti::internal::inline ops
