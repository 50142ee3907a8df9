#include "engine/compiler/fusion/groups/group.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "engine/compiler/passes/analysis/memory_order.h"
#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"

namespace smalti::internal::engine {
namespace {

using codegen::Kernel;

/// The values that are outputs, or that some group loads.
std::vector<bool> findStored(const Graph& graph, const std::vector<Group>& groups) {
  std::vector<bool> stored(graph.values.size());
  const auto note = [&](const Expr& body) {
    for (const Expr& load : collect(body, Op::Load)) stored[load.id()] = true;
  };
  for (const Port& port : graph.outputs) stored[port.value] = true;
  for (const Group& group : groups) {
    if (group.result.defined()) forEachBody(graph[group.members[0].value].definition, note);
    for (const auto& step : group.reductions.steps) note(step.body);
    for (const Member& member : group.members) note(member.element);
  }
  return stored;
}

/// `element` without a rounding that its store would only repeat.
Expr unrounded(const Value& value, const Expr& element) {
  for (const Expr& operand : element.operands()) {
    if (operand.type() == element.type() && asStored(value, operand) == element) return operand;
  }
  return element;
}

class Emitter {
 public:
  Emitter(const Graph& graph, const Group& group, const std::vector<bool>& stored)
      : graph_(graph), group_(group) {
    for (const Member& member : group.members) {
      if (stored[member.value]) stores_.push_back(&member);
    }
  }

  bool storesAnything() const { return !stores_.empty(); }

  Kernel emit(const Arithmetic& arithmetic) {
    if (group_.result.defined()) {
      emitAnchor(arithmetic);
    } else {
      emitLoops();
    }
    for (const Member* member : stores_) {
      const Expr value = lowered(unrounded(graph_[member->value], member->element));
      const Expr offset = lowered(offsetOf(graph_[member->value], member->position));
      stage_.outputs.push_back({bufferOf(member->value), offset, value});
    }
    std::vector<std::string> origins;
    std::unordered_set<std::string> seen;
    for (const Member& member : group_.members) {
      for (const std::string& origin : graph_[member.value].origins) {
        if (seen.insert(origin).second) origins.push_back(origin);
      }
    }
    return {{std::move(stage_)}, std::move(origins)};
  }

 private:
  void emitAnchor(const Arithmetic& arithmetic) {
    const Value& value = graph_[group_.members[0].value];
    Definition definition = value.definition;
    forEachBody(definition, [&](Expr& body) { body = lowered(body); });
    if (const auto* it = std::get_if<Contract>(&definition)) stage_.anchor = *it;
    if (const auto* it = std::get_if<Conv>(&definition)) stage_.anchor = *it;
    if (const auto* it = std::get_if<Attention>(&definition)) stage_.anchor = *it;
    stage_.axes = group_.axes;
    stage_.result = group_.result;
    stage_.numerics = {value.numerics.exact, value.numerics.wide};
    const auto isWide = [&](const std::string& node) {
      return arithmetic.wide.whole.contains(node);
    };
    stage_.numerics.roundsToBytes =
        value.numerics.roundsToBytes && std::ranges::none_of(value.origins, isWide);
    stage_.operandType = byteOperandOf(value).value_or(arithmetic.operandType(graph_, value));
    if (const auto* it = std::get_if<RoutineCall>(&definition)) {
      stage_.anchor = *it;
      if (!it->isBuiltIn()) stage_.operandType = arithmetic.operandType(ElementType::Float32);
    }
    // Heads too shallow for one matrix instruction gain nothing from rounding their weights.
    const auto* attention = std::get_if<Attention>(&definition);
    if (attention && isTrue(attention->depth.extent() < 16))
      stage_.operandType = computeType(value.type);
  }

  /// Renumbers the axes so that the last is the one along which memory is contiguous: that of the
  /// first store, or of the largest operand that is reduced.
  void emitLoops() {
    const auto& steps = group_.reductions.steps;
    Exprs outer = inMemoryOrder(group_.axes, graph_[stores_[0]->value], stores_[0]->position);
    Exprs inner = group_.reductions.inner;
    if (const Expr load = steps.empty() ? Expr() : largestLoad(graph_, steps[0].body);
        load.defined()) {
      outer = inMemoryOrder(outer, graph_[load.id()], indicesOf(load));
      inner = inMemoryOrder(inner, graph_[load.id()], indicesOf(load));
    }
    stage_.axes = axesOf(extentsOf(outer));
    codegen::Reductions reductions{axesOf(extentsOf(inner), outer.size())};
    oldAxes_ = joined({outer, inner});
    newAxes_ = joined({stage_.axes, reductions.inner});
    for (const auto& step : steps) {
      reductions.steps.push_back({step.combiner, lowered(step.body), step.result});
    }
    if (!steps.empty()) stage_.anchor = std::move(reductions);
  }

  /// Over the kernel's axes, with Loads that read its buffers at an offset.
  Expr lowered(const Expr& expr) {
    return replaceLoads(substitute(expr, oldAxes_, newAxes_), [&](const Expr& source) {
      const Value& value = graph_[source.id()];
      return load(bufferOf(source.id()), value.type, {offsetOf(value, indicesOf(source))},
                  source.mask());
    });
  }

  int bufferOf(ValueId id) {
    const auto [entry, added] = buffers_.try_emplace(id, stage_.buffers.size());
    const Value& value = graph_[id];
    if (added) {
      stage_.buffers.push_back({id, value.type, elementsOf(value), is<Constant>(value),
                                value.type == ElementType::Float16 && !value.numerics.narrowed,
                                value.numerics.partial});
    }
    return entry->second;
  }

  const Graph& graph_;
  const Group& group_;
  std::vector<const Member*> stores_;
  Exprs oldAxes_;
  Exprs newAxes_;
  std::unordered_map<ValueId, int> buffers_;
  codegen::Stage stage_;
};

}  // namespace

std::vector<Kernel> emitKernels(const Graph& graph, const std::vector<Group>& groups,
                                const Arithmetic& arithmetic) {
  const std::vector<bool> stored = findStored(graph, groups);
  std::vector<Kernel> kernels;
  for (const Group& group : groups) {
    // Placing a reader can simplify its Loads away, and leave a group with nothing to do.
    Emitter emitter(graph, group, stored);
    if (!emitter.storesAnything()) continue;
    kernels.push_back(emitter.emit(arithmetic));
    codegen::verify(kernels.back());
  }
  return kernels;
}

}  // namespace smalti::internal::engine
