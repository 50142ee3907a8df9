#include "ops/library/common/graph_builder.h"

#include <algorithm>
#include <map>

#include "ops/graph/routine.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::inline ops {
namespace {

/// Larger values stay as they are defined, so that weights are read once, when they are packed.
constexpr int64_t foldLimit = 4096;
constexpr int64_t formulaNodeLimit = 512;
constexpr int64_t elementLimit = int64_t{1} << 44;

bool isEmpty(const Shape& shape) { return std::count(shape.begin(), shape.end(), Expr(0)) > 0; }

void checkShape(const Shape& shape) {
  if (shape.size() > GraphBuilder::rankLimit) {
    unsupported("a tensor has {} dimensions, and the limit is {}", shape.size(),
                GraphBuilder::rankLimit);
  }
  double elements = 1;
  for (const Expr& size : shape) {
    if (size.bounds().high < 0) invalidInput("shape {} has a negative dimension", toString(shape));
    elements *= std::max<int64_t>(size.bounds().low, 1);
  }
  if (elements > elementLimit)
    invalidInput("shape {} has more than 2^44 elements", toString(shape));
}

bool hasAtMost(const Shape& shape, int64_t elements) {
  return staticSizes(shape) && *product(shape).integer() <= elements;
}

/// Whether `element` checks all that `index` does. One that is the same at every index does not.
bool keepsChecks(const Expr& index, const Expr& element) {
  return std::ranges::all_of(collect(index, Op::CheckedIndex),
                             [&](const Expr& check) { return contains(element, check); });
}

/// Whether a value can be computed without the symbols' values.
bool isStatic(const Value& value) {
  Exprs inner = innerAxesOf(value.definition);
  if (const auto* call = std::get_if<RoutineCall>(&value.definition)) {
    const auto isFixed = [](const auto& local) { return staticSizes(local.shape).has_value(); };
    if (!call->isBuiltIn() || !std::ranges::all_of(call->routine().locals, isFixed)) return false;
    inner = call->routine().tasks;
    forEachStep(call->routine().body, [&](const Routine::Step& step) {
      if (const Routine::Range* range = rangeOf(step)) inner.push_back(range->axis);
    });
  }
  bool usesSymbols = false;
  forEachBody(value.definition, [&](const Expr& body) { usesSymbols |= has(body, Op::Symbol); });
  return !std::holds_alternative<Input>(value.definition) && !usesSymbols &&
         staticSizes(value.shape) && staticSizes(extentsOf(inner));
}

Expr elementOf(const Tensor& tensor, int64_t position) {
  const ElementType type = tensor.type();
  if (isFloat(type)) return realConstant(type, tensor.realAt(position));
  return integerConstant(type, tensor.integerAt(position));
}

/// One element, or an arithmetic progression such as a table of positions.
Expr formulaOf(const Tensor& tensor, const Shape& shape) {
  if (tensor.elements() == 1) return elementOf(tensor, 0);
  if (tensor.elements() == 0 || !isSigned(tensor.type())) return {};
  const auto isModest = [](int64_t value) { return value == static_cast<int32_t>(value); };
  if (!isModest(tensor.integerAt(0)) || !isModest(tensor.integerAt(1))) return {};
  const int64_t first = tensor.integerAt(0), step = tensor.integerAt(1) - first;
  for (int64_t i = 2; i < tensor.elements(); ++i) {
    if (!isModest(first + i * step) || tensor.integerAt(i) != first + i * step) return {};
  }
  return cast(flatten(axesOf(shape), shape) * step + first, tensor.type());
}

Expr formulaOf(const Value& value) {
  if (const auto* constant = std::get_if<Constant>(&value.definition)) {
    return formulaOf(constant->tensor, value.shape);
  }
  const auto* map = std::get_if<Map>(&value.definition);
  if (!map) return {};
  if (map->body.op() == Op::Constant) return map->body;
  // Whether to compute a large table of floats again at each use is for fusion to say.
  if (isFloat(value.type) && !hasAtMost(value.shape, GraphBuilder::symbolicLimit)) return {};
  int64_t nodes = 0;
  bool readsData = false;
  forEachNode(map->body, [&](const Expr& node) {
    ++nodes;
    readsData |= node.op() == Op::Load || node.op() == Op::CheckedIndex;
  });
  return readsData || nodes > formulaNodeLimit ? Expr() : cast(map->body, value.type);
}

}  // namespace

std::optional<Integers> staticSizes(const Shape& shape) {
  Integers sizes;
  for (const Expr& size : shape) {
    if (!size.integer()) return std::nullopt;
    sizes.push_back(*size.integer());
  }
  return sizes;
}

Expr Array::operator()(const Exprs& indices) const { return builder->at(*this, indices); }

Array GraphBuilder::append(ElementType type, const Shape& shape, Definition definition) {
  checkShape(shape);
  const ValueId id = graph_.add({type, shape, std::move(definition)});
  if (!origin_.empty()) graph_[id].origins = {origin_};
  formulas_.push_back(formulaOf(graph_[id]));
  return {this, id, type, shape};
}

Array GraphBuilder::input(const std::string& name, ElementType type, const Shape& shape) {
  Array array = append(type, shape, Input{});
  graph_.inputs.push_back({name, array.id});
  return array;
}

Array GraphBuilder::constant(const Tensor& tensor) {
  Array array =
      append(tensor.type(), Shape(tensor.shape().begin(), tensor.shape().end()), Constant{tensor});
  graph_[array.id].origins.clear();
  return array;
}

Array GraphBuilder::literal(ElementType type, const Shape& shape, const Exprs& elements) {
  if (elements.empty()) return constant(Tensor(type, *staticSizes(shape)));
  const Expr position = flatten(axesOf(shape), shape);
  Expr body = cast(elements.back(), computeType(type));
  for (size_t i = elements.size() - 1; i > 0; --i) {
    body = where(position < i, cast(elements[i - 1], computeType(type)), body);
  }
  return add(type, shape, Map{body});
}

Array GraphBuilder::map(ElementType type, const Shape& shape, const MapBody& body) {
  checkShape(shape);
  if (isEmpty(shape)) return add(type, shape, Map{integerConstant(type, 0)});
  const Expr element = liftIntegers(cast(body(axesOf(shape)), computeType(type)));
  if (const auto elements = symbolicElements(shape, element))
    return literal(type, shape, *elements);
  return add(type, shape, Map{element});
}

Array GraphBuilder::reduce(ElementType type, const Shape& shape, Combiner combiner,
                           const Shape& inner, const ReduceBody& body) {
  if (isEmpty(shape) || isEmpty(inner)) {
    return map(type, shape, [&](const Exprs&) { return identityOf(combiner, type); });
  }
  const Exprs innerAxes = axesOf(inner, static_cast<int>(shape.size()));
  const Expr element = cast(body(axesOf(shape), innerAxes), computeType(type));
  // The product of a shape's sizes, and the like. The greatest or least of floats rounds nothing.
  const bool selects = combiner == Combiner::Minimum || combiner == Combiner::Maximum;
  if ((!isFloat(type) || selects) && hasAtMost(shape, 1)) {
    const Expr shifted = substitute(element, innerAxes, axesOf(inner));
    if (const auto terms = symbolicElements(inner, shifted)) {
      Expr total = terms->front();
      for (size_t i = 1; i < terms->size(); ++i) total = combine(combiner, total, (*terms)[i]);
      return literal(type, shape, {liftIntegers(total)});
    }
  }
  return add(type, shape, Reduce{combiner, innerAxes, element});
}

Array GraphBuilder::add(ElementType type, const Shape& shape, Definition definition) {
  checkShape(shape);
  if (isEmpty(shape)) definition = Map{integerConstant(type, 0)};
  Value value{type, shape, std::move(definition)};
  // A formula has no elements in memory, so nothing else bounds a reduction over one.
  const auto* reduction = std::get_if<Reduce>(&value.definition);
  const bool brief = reduction ? hasAtMost(extentsOf(reduction->inner), 1 << 24)
                               : !std::holds_alternative<RoutineCall>(value.definition);
  if (hasAtMost(shape, formulaOf(value).defined() ? symbolicLimit : foldLimit) && brief &&
      isStatic(value)) {
    const auto isConstant = [&](ValueId id) {
      return std::holds_alternative<Constant>(graph_[id].definition);
    };
    const std::vector<ValueId> operands = operandsOf(value.definition);
    // A product must see that its weights are quantised, however few they are. Float16 carries the
    // small floats.
    const bool dequantises =
        isFloat(type) && shape.size() > 1 && std::ranges::any_of(operands, [&](ValueId id) {
          const ElementType stored = graph_[id].type;
          return (isInteger(stored) && bytesOf(stored) == 1) ||
                 (stored == ElementType::Float16 && type == ElementType::Float32);
        });
    if (!dequantises && std::all_of(operands.begin(), operands.end(), isConstant)) {
      return constant(
          compute(value, [&](int id) { return std::get<Constant>(graph_[id].definition).tensor; }));
    }
  }
  return append(type, shape, std::move(value.definition));
}

std::optional<Exprs> GraphBuilder::symbolicElements(const Shape& shape, const Expr& body) {
  if (!hasAtMost(shape, symbolicLimit) || !has(body, Op::Symbol)) return std::nullopt;
  const Exprs axes = axesOf(shape);
  const auto resolve = [&](const Expr& node) {
    if (node.op() != Op::Load || !isTrue(node.mask())) return node;
    return at({this, node.id(), graph_[node.id()].type, graph_[node.id()].shape}, indicesOf(node));
  };
  Exprs elements;
  for (int64_t i = 0, count = *product(shape).integer(); i < count; ++i) {
    const Expr element =
        liftIntegers(rewrite(substitute(body, axes, unflatten(i, shape)), resolve));
    if (has(element, Op::Load) || has(element, Op::CheckedIndex)) return std::nullopt;
    elements.push_back(element);
  }
  return elements;
}

Expr GraphBuilder::at(const Array& array, const Exprs& indices) const {
  SMALTI_CHECK(indices.size() == array.shape.size());
  if (isEmpty(array.shape)) return integerConstant(array.type, 0);
  if (formulas_[array.id].defined()) {
    Expr element = substitute(formulas_[array.id], axesOf(array.shape), indices);
    if (std::ranges::all_of(indices, [&](const Expr& it) { return keepsChecks(it, element); }))
      return element;
  }
  if (const auto* constant = std::get_if<Constant>(&graph_[array.id].definition)) {
    const int64_t position = flatten(indices, array.shape).integer().value_or(-1);
    if (position >= 0 && position < constant->tensor.elements())
      return elementOf(constant->tensor, position);
  }
  return graph_.at(array.id, indices);
}

std::optional<Tensor> GraphBuilder::constantOf(const Array& array) const {
  std::map<ValueId, Tensor> needed;
  std::vector<ValueId> pending{array.id};
  while (!pending.empty()) {
    const ValueId id = pending.back();
    pending.pop_back();
    if (!needed.try_emplace(id).second) continue;
    if (!isStatic(graph_[id])) return std::nullopt;
    for (ValueId operand : operandsOf(graph_[id].definition)) pending.push_back(operand);
  }
  for (auto& [id, tensor] : needed) {
    tensor = compute(graph_[id], [&](int operand) { return needed.at(operand); });
  }
  return needed.at(array.id);
}

std::optional<Exprs> GraphBuilder::knownSizesOf(const Array& array, Expr* obstacle) {
  if (!hasAtMost(array.shape, foldLimit)) return std::nullopt;
  Exprs sizes;
  if (const auto tensor = constantOf(array)) {
    for (int64_t i = 0; i < tensor->elements(); ++i) sizes.emplace_back(tensor->integerAt(i));
    return sizes;
  }
  for (int64_t i = 0, count = *product(array.shape).integer(); i < count; ++i) {
    const Expr element =
        liftIntegers(cast(at(array, unflatten(i, array.shape)), ElementType::Int64));
    const auto size = has(element, Op::Load) ? std::nullopt : asIndex(element);
    if (!size) {
      if (obstacle != nullptr) *obstacle = element;
      return std::nullopt;
    }
    sizes.push_back(*size);
  }
  return sizes;
}

Exprs GraphBuilder::sizesOf(const Array& array, std::string_view role) {
  Expr obstacle;
  if (auto sizes = knownSizesOf(array, &obstacle)) return std::move(*sizes);
  if (!obstacle.defined()) {
    unsupported("{} has shape {}; at most {} elements can be read when a model is compiled", role,
                toString(array.shape), foldLimit);
  }
  if (has(obstacle, Op::Load))
    unsupported("{} depends on data that is known only at run time", role);
  unsupported("{} holds {}, which needs the inputs' shapes to be pinned", role, toString(obstacle));
}

void GraphBuilder::addRequirement(const Expr& condition, const std::string& message) {
  if (condition.integer()) invalidInput("{}", message);
  if (std::ranges::count(graph_.requirements, condition, &Requirement::condition) > 0) return;
  graph_.requirements.push_back({condition, origin_.empty() ? message : origin_ + ": " + message});
}

void GraphBuilder::assumeNotOne(const Expr& size) {
  const Expr isNotOne = (size > 1) | (size < 1);
  require(isNotOne, "the rank depends on whether {} is 1", toString(size));
  // The importer may have made an earlier trace's requirement into the symbols' bounds.
  const Expr least = rewrite(size, [](const Expr& it) { return it.op() == Op::Symbol ? 1 : it; });
  graph_.assumesRank |= !isTrue(isNotOne) || (size.bounds().low > 1 && !(least.integer() > 1));
}

void GraphBuilder::output(const std::string& name, const Array& array) {
  graph_.outputs.push_back({name, array.id});
}

Graph GraphBuilder::finish() {
  tidy(graph_);
  return std::move(graph_);
}

}  // namespace smalti::internal::inline ops
