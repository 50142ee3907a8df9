#include "engine/compiler/fusion/groups/group.h"

#include <algorithm>
#include <optional>

#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/solve_indices.h"

namespace smalti::internal::engine {
namespace {

/// Bounds a kernel's size, and the work of planning it.
constexpr size_t mostMembers = 32;

Exprs substituteAll(const Exprs& items, const Exprs& from, const Exprs& to) {
  return mapped(items, [&](const Expr& item) { return substitute(item, from, to); });
}

/// A body over axes of its own, moved onto a group's: `point` visits each of its points once.
struct Placement {
  Exprs point;
  Expr element;
  bool alongRow;
};

class Placer {
 public:
  Placer(const Graph& graph, const Readers& readers, const Group& group, const Exprs& axes,
         const Expr& body)
      : graph_(graph),
        readers_(readers),
        group_(group),
        axes_(axes),
        body_(body),
        loads_(collect(body, Op::Load)) {}

  std::variant<Placement, Obstacle> place() {
    if (group_.members.size() >= mostMembers) return Obstacle{"the kernel is full"};
    if (!takesEpilogue(graph_[group_.members[0].value]))
      return Obstacle{"a routine that works in place or has several outputs has no epilogue"};
    const Expr points = countOf(axes_);
    alongRow_ = points != countOf(group_.axes);
    if (alongRow_ && points != countOf(group_.axes) * countOf(group_.reductions.inner)) {
      return Obstacle{"it has a different number of elements"};
    }
    auto point = throughMember();
    if (!point && alongRow_) point = throughSharedLoad();
    if (!point && alongRow_) point = throughRowResult();
    if (!point && alongRow_) point = throughSameRows();
    if (!point) return Obstacle{"it does not read each element exactly once"};

    bool elsewhere = false;
    const Expr element = replaceLoads(substitute(body_, axes_, *point), [&](const Expr& load) {
      const Member* member = group_.find(load.id());
      if (!member) return load;
      elsewhere |= !sameElement(indicesOf(load), member->position, graph_[load.id()].shape);
      const bool shared = readers_[load.id()].size() > 1;
      return where(load.mask(), asRead(graph_[load.id()], member->element, shared),
                   zeroOf(load.type()));
    });
    if (elsewhere) return Obstacle{"it also reads elements that other threads compute"};
    if (!isManageable(element)) return Obstacle{"its expression would grow too large"};
    return Placement{*point, element, alongRow_};
  }

 private:
  /// The point that reads the element of a member which the kernel has just computed.
  std::optional<Exprs> throughMember() const {
    for (const Expr& load : loads_) {
      const Member* member = group_.find(load.id());
      if (!member || member->alongRow != alongRow_ || !isPlainLoad(load)) continue;
      auto point = invertIndices(axes_, indicesOf(load), graph_[load.id()].shape, member->position);
      if (point) return point;
    }
    return std::nullopt;
  }

  /// The point that reads the same element of an outside value as the first reduction does.
  std::optional<Exprs> throughSharedLoad() const {
    const Expr theirs = largestLoad(graph_, group_.reductions.steps[0].body);
    if (!theirs.defined() || !isPlainLoad(theirs)) return std::nullopt;
    const Exprs all = joined({group_.axes, group_.reductions.inner});
    for (const Expr& load : loads_) {
      if (load.id() != theirs.id() || !isPlainLoad(load)) continue;
      auto point =
          invertIndices(axes_, indicesOf(load), graph_[load.id()].shape, indicesOf(theirs));
      // The reduction may read an element twice. If every point can be reached, it does not.
      if (point && invertIndices(all, *point, extentsOf(axes_), asIndices(axes_))) return point;
    }
    return std::nullopt;
  }

  /// The points that read the row's result, laid along the row in their own order.
  std::optional<Exprs> throughRowResult() const {
    const Exprs& inner = group_.reductions.inner;
    for (const Expr& load : loads_) {
      const Member* member = group_.find(load.id());
      if (!member || member->alongRow || !isPlainLoad(load)) continue;
      auto point = solveIndices(axes_, indicesOf(load), graph_[load.id()].shape, member->position);
      if (!point) continue;
      Shape rest;
      for (size_t which = 0; which < axes_.size(); ++which) {
        if (!(*point)[which].defined()) rest.push_back(axes_[which].extent());
      }
      if (product(rest) != countOf(inner)) continue;
      const Exprs along = unflatten(flatten(inner, extentsOf(inner)), rest);
      auto next = along.begin();
      for (Expr& index : *point) {
        if (!index.defined()) index = *next++;
      }
      return point;
    }
    return std::nullopt;
  }

  /// The first reduction's own points, for another over the same axes that makes the same load,
  /// even a masked one.
  std::optional<Exprs> throughSameRows() const {
    const Value& first = graph_[group_.members[0].value];
    const auto* reduce = std::get_if<Reduce>(&first.definition);
    const bool isSame = reduce && axes_ == joined({axesOf(first.shape), reduce->inner}) &&
                        std::ranges::count(loads_, largestLoad(graph_, reduce->body)) > 0;
    return isSame ? std::optional(asIndices(axes_)) : std::nullopt;
  }

  const Graph& graph_;
  const Readers& readers_;
  const Group& group_;
  const Exprs& axes_;
  const Expr& body_;
  Exprs loads_;
  bool alongRow_ = false;
};

void addStep(Group& group, ValueId id, const Exprs& position, Combiner combiner, const Expr& body) {
  const Expr result = variable(group.reductions.steps.size(), body.type());
  group.reductions.steps.push_back({combiner, body, result});
  group.members.push_back({id, position, result});
}

/// A pointwise group becomes the rows of the Reduce that `placement` puts on it.
Joined reducePointwise(const Graph& graph, const Group& group, ValueId id,
                       const Placement& placement) {
  const auto& reduce = std::get<Reduce>(graph[id].definition);
  const Exprs outer = axesOf(graph[id].shape);
  const Exprs all = joined({outer, reduce.inner});
  const auto back = invertIndices(group.axes, placement.point, extentsOf(all), asIndices(all));
  if (!back) return Obstacle{"its rows cut across the kernel's axes"};
  Group rows{.axes = varying(outer), .reductions = {.inner = varying(reduce.inner)}};
  for (const Member& member : group.members) {
    rows.members.push_back({member.value, substituteAll(member.position, group.axes, *back),
                            substitute(member.element, group.axes, *back), true, member.partial});
  }
  addStep(rows, id, asIndices(outer), reduce.combiner,
          substitute(placement.element, group.axes, *back));
  return rows;
}

Joined joinReduce(const Graph& graph, const Readers& readers, const Group& group, ValueId id) {
  if (group.result.defined()) return Obstacle{"a reduction cannot be the epilogue of a matmul"};
  const auto& reduce = std::get<Reduce>(graph[id].definition);
  const Exprs outer = axesOf(graph[id].shape);
  const Exprs all = joined({outer, reduce.inner});
  const auto placed = Placer(graph, readers, group, all, reduce.body).place();
  if (const auto* obstacle = std::get_if<Obstacle>(&placed)) return *obstacle;
  const auto& placement = std::get<Placement>(placed);
  if (group.reductions.steps.empty()) return reducePointwise(graph, group, id, placement);

  const Exprs position(placement.point.begin(), placement.point.begin() + outer.size());
  const auto movesAlongRow = [&](const Expr& index) {
    return containsAny(index, group.reductions.inner);
  };
  if (!placement.alongRow || countOf(outer) != countOf(group.axes) ||
      std::any_of(position.begin(), position.end(), movesAlongRow)) {
    return Obstacle{"it reduces over other rows"};
  }
  Group larger = group;
  addStep(larger, id, position, reduce.combiner, placement.element);
  return larger;
}

}  // namespace

const Member* Group::find(ValueId id) const {
  for (const Member& member : members) {
    if (member.value == id && !member.partial) return &member;
  }
  return nullptr;
}

Group startGroup(const Graph& graph, ValueId id) {
  const Value& value = graph[id];
  const Exprs axes = axesOf(value.shape);
  Group group{.axes = varying(axes)};
  if (const auto* map = std::get_if<Map>(&value.definition)) {
    group.members.push_back({id, asIndices(axes), map->body});
  } else if (const auto* reduce = std::get_if<Reduce>(&value.definition)) {
    group.reductions.inner = varying(reduce->inner);
    addStep(group, id, asIndices(axes), reduce->combiner, reduce->body);
  } else {
    group.axes = axes;
    // Variable 0 is an Attention's matmul.
    const auto* call = std::get_if<RoutineCall>(&value.definition);
    group.result = variable(1 + (call ? call->output : 0), value.type);
    group.members.push_back({id, asIndices(axes), group.result});
  }
  return group;
}

Joined join(const Graph& graph, const Readers& readers, const Group& group, ValueId id) {
  if (is<Reduce>(graph[id])) return joinReduce(graph, readers, group, id);
  const Exprs axes = axesOf(graph[id].shape);
  return join(graph, readers, group, id,
              {axes, asIndices(axes), std::get<Map>(graph[id].definition).body});
}

Joined join(const Graph& graph, const Readers& readers, const Group& group, ValueId id,
            const Piece& piece) {
  const auto placed = Placer(graph, readers, group, piece.axes, piece.body).place();
  if (const auto* obstacle = std::get_if<Obstacle>(&placed)) return *obstacle;
  const auto& placement = std::get<Placement>(placed);
  Group larger = group;
  larger.members.push_back({id, substituteAll(piece.position, piece.axes, placement.point),
                            placement.element, placement.alongRow,
                            extentsOf(piece.axes) != graph[id].shape});
  return larger;
}

}  // namespace smalti::internal::engine
