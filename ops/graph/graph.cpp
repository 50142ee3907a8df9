#include "ops/graph/graph.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "ops/expr/expr_queries.h"
#include "ops/graph/routine.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::inline ops {
namespace {

std::vector<Expr*> bodiesOf(Definition& definition) {
  using Bodies = std::vector<Expr*>;
  return std::visit(
      Overloaded{
          [](Input&) { return Bodies{}; },
          [](Constant&) { return Bodies{}; },
          [](Map& map) { return Bodies{&map.body}; },
          [](Reduce& reduce) { return Bodies{&reduce.body}; },
          [](Contract& product) { return Bodies{&product.left, &product.right, &product.bias}; },
          [](Conv& conv) { return Bodies{&conv.input, &conv.weight, &conv.bias}; },
          [](Attention& it) {
            Bodies bodies{&it.queries, &it.keys, &it.values, &it.score, &it.hidden};
            if (auto& keys = it.ranges) {
              bodies.insert(bodies.end(), {&keys->first, &keys->end, &keys->plainFirst,
                                           &keys->plainEnd, &keys->plainScore});
            }
            return bodies;
          },
          [](Scan& scan) { return Bodies{&scan.body}; },
          [](Sort& sort) { return Bodies{&sort.key}; },
          [](Scatter& it) { return Bodies{&it.initial, &it.place, &it.element}; },
          [](RoutineCall& call) {
            if (call.isBuiltIn()) return ops::bodiesOf(const_cast<Routine&>(call.routine()));
            Bodies bodies;
            for (Expr& operand : call.operands) bodies.push_back(&operand);
            return bodies;
          },
      },
      definition);
}

/// The operands of the values that the ports need.
struct Dependencies {
  std::vector<bool> live;
  std::vector<std::vector<ValueId>> operands;
};

Dependencies findDependencies(const Graph& graph) {
  Dependencies found{std::vector<bool>(graph.values.size()),
                     std::vector<std::vector<ValueId>>(graph.values.size())};
  auto pending = mapped(graph.inputs, &Port::value);
  for (const Port& port : graph.outputs) pending.push_back(port.value);
  while (!pending.empty()) {
    const ValueId id = pending.back();
    pending.pop_back();
    SMALTI_CHECK(id >= 0 && id < graph.values.size());
    if (found.live[id]) continue;
    found.live[id] = true;
    found.operands[id] = operandsOf(graph[id].definition);
    pending.insert(pending.end(), found.operands[id].begin(), found.operands[id].end());
  }
  return found;
}

/// The live values in their present order, except that a late operand moves before its first user.
std::vector<ValueId> dependencyOrder(const Dependencies& dependencies) {
  enum class State : uint8_t { Unseen, Open, Placed };
  std::vector<State> states(dependencies.live.size());
  std::vector<ValueId> order;
  std::vector<std::pair<ValueId, size_t>> path;  // Each value with its next operand
  const auto open = [&](ValueId id) {
    if (states[id] == State::Open) internalError("%{} depends on itself", id);
    if (states[id] == State::Placed) return;
    states[id] = State::Open;
    path.emplace_back(id, 0);
  };
  for (ValueId root = 0; root < states.size(); ++root) {
    if (dependencies.live[root]) open(root);
    while (!path.empty()) {
      auto& [id, next] = path.back();
      if (next < dependencies.operands[id].size()) {
        open(dependencies.operands[id][next++]);
      } else {
        states[id] = State::Placed;
        order.push_back(id);
        path.pop_back();
      }
    }
  }
  return order;
}

void renumberLoads(Definition& definition, const std::vector<ValueId>& newIds) {
  forEachBody(definition, [&](Expr& body) {
    body = replaceLoads(body, [&](const Expr& node) {
      return load(newIds[node.id()], node.type(), indicesOf(node), node.mask());
    });
  });
}

}  // namespace

ValueId Graph::add(Value value) {
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size()) - 1;
}

Expr Graph::at(ValueId id, Exprs indices) const {
  return load(id, values[id].type, std::move(indices));
}

void forEachBody(Definition& definition, const std::function<void(Expr&)>& visitor) {
  // A copy of the graph shares the callee, and must not see it change.
  if (auto* call = std::get_if<RoutineCall>(&definition); call && call->isBuiltIn())
    call->callee = std::make_shared<Callee>(*call->callee);
  for (Expr* body : bodiesOf(definition)) visitor(*body);
}

void forEachBody(const Definition& definition, const std::function<void(const Expr&)>& visitor) {
  for (const Expr* body : bodiesOf(const_cast<Definition&>(definition))) visitor(*body);
}

std::vector<ValueId> operandsOf(const Definition& definition) {
  std::vector<ValueId> operands;
  std::unordered_set<ValueId> seen;
  forEachBody(definition, [&](const Expr& body) {
    for (const Expr& read : collect(body, Op::Load)) {
      if (seen.insert(read.id()).second) operands.push_back(read.id());
    }
  });
  return operands;
}

Expr inlineLoad(const Graph& graph, const Expr& load) {
  const Value& value = graph[load.id()];
  const Map* map = std::get_if<Map>(&value.definition);
  SMALTI_CHECK(map != nullptr);
  Expr element = substitute(map->body, axesOf(value.shape), indicesOf(load));
  if (isTrue(load.mask())) return element;
  Expr guarded = guard(element, load.mask());
  if (element.op() == Op::Load) return guarded;  // It is already zero where it is masked.
  return where(load.mask(), guarded, identityOf(Combiner::Sum, element.type()));
}

void tidy(Graph& graph) {
  const Dependencies dependencies = findDependencies(graph);
  std::vector<ValueId> newIds(graph.values.size(), -1);
  std::vector<Value> values;
  for (ValueId id : dependencyOrder(dependencies)) {
    newIds[id] = static_cast<ValueId>(values.size());
    values.push_back(std::move(graph[id]));
    const auto moved = [&](ValueId operand) { return newIds[operand] != operand; };
    if (std::ranges::any_of(dependencies.operands[id], moved))
      renumberLoads(values.back().definition, newIds);
  }
  graph.values = std::move(values);
  for (Port& port : graph.inputs) port.value = newIds[port.value];
  for (Port& port : graph.outputs) port.value = newIds[port.value];
}

Exprs innerAxesOf(const Definition& definition) {
  if (const auto* reduce = std::get_if<Reduce>(&definition)) return reduce->inner;
  if (const auto* contract = std::get_if<Contract>(&definition)) return contract->k;
  if (const auto* it = std::get_if<Attention>(&definition)) return {it->key, it->depth};
  if (const auto* sort = std::get_if<Sort>(&definition)) return {sort->candidate};
  if (const auto* scatter = std::get_if<Scatter>(&definition)) return {scatter->update};
  Exprs inner;
  if (const auto* conv = std::get_if<Conv>(&definition)) {
    inner = {conv->channel, conv->groupChannel};
    for (const Window& window : conv->windows)
      inner.insert(inner.end(), {window.input, window.tap});
  }
  return inner;
}

}  // namespace smalti::internal::inline ops
