#include "engine/compiler/paging/append_in_place.h"

#include <algorithm>

#include "engine/compiler/paging/place_positions.h"
#include "engine/compiler/paging/reorder_keys.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "ops/library/common/support.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

/// One that a session can do in place.
std::optional<Append> appendOf(const Graph& graph, const StateBinding& binding) {
  const ValueId past = graph.inputs[binding.input].value;
  const ValueId present = graph.outputs[binding.output].value;
  for (int dimension = 0; dimension < std::ssize(graph[past].shape); ++dimension) {
    std::optional<Append> append = findAppend(graph, past, present, dimension);
    if (!append || !(append->hasFixedSize || binding.grows == dimension)) continue;
    // The new part is an input of the placer.
    const bool isPlain = append->count().integer() || append->count().op() == Op::Symbol;
    if (isPlain || !append->start.defined()) return append;
  }
  return std::nullopt;
}

/// The starts of some sequences, which any number of caches may share.
struct Starts {
  Expr checked;  ///< As the model computes them
  Exprs axes;    ///< Along which they vary
  Expr length;   ///< Of the pasts
  Expr most;
  std::vector<std::string> origins;  ///< Of the first append
  ValueId stored = 0;

  /// In a graph where `id` holds them.
  Expr from(ValueId id) const { return clamp(cast(load(id, Int32, axes), Index), 0, most); }
};

class Rewriter {
 public:
  Rewriter(Graph& graph, const StateBindings& bindings) : graph_(graph), bindings_(bindings) {
    for (const StateBinding& binding : bindings) appends_.push_back(appendOf(graph, binding));
  }

  InPlace run() {
    InPlace made;
    storeStarts();
    if (!starts_.empty()) made.placer = separateNewParts();
    for (size_t which = 0; which < bindings_.size(); ++which)
      made.renewals.push_back(arrangePorts(bindings_[which], appends_[which]));
    tidy(graph_);
    return made;
  }

 private:
  static bool hasStart(const std::optional<Append>& it) { return it && it->start.defined(); }

  std::vector<Starts>::const_iterator startsOf(const Append& append) const {
    return std::ranges::find_if(starts_, [&](const Starts& it) {
      return it.checked == append.start && it.length == graph_[append.past].shape[append.dimension];
    });
  }

  /// One kernel checks them, and all the others read them as they are.
  void storeStarts() {
    for (const std::optional<Append>& append : appends_) {
      if (!hasStart(append) || startsOf(*append) != starts_.end()) continue;
      const Expr length = graph_[append->past].shape[append->dimension];
      starts_.push_back({append->start, axesIn({append->start}, axesOf(append->shape)), length,
                         append->hasFixedSize ? length - append->count() : length,
                         graph_[append->present].origins});
    }
    const auto end = static_cast<ValueId>(graph_.values.size());
    for (Starts& it : starts_) {
      const Shape shape = extentsOf(it.axes);
      it.stored = graph_.add({Int32, shape,
                              Map{cast(substitute(it.checked, it.axes, axesOf(shape)), Int32)},
                              it.origins});
    }
    const Exprs checked = mapped(starts_, &Starts::checked);
    const Exprs read = mapped(starts_, [](const Starts& it) { return it.from(it.stored); });
    const auto replace = [&](Expr& body) { body = withStarts(body, checked, read); };
    for (ValueId id = 0; id < end && !starts_.empty(); ++id)
      forEachBody(graph_[id].definition, replace);
    for (std::optional<Append>& append : appends_) {
      if (hasStart(append)) replace(append->element);
    }
  }

  /// Adds the outputs that GraphTraits::placer describes, and gives the graph that takes them.
  Graph separateNewParts() {
    Graph placer;
    const auto addInput = [&](const Value& like) {
      const std::string name = fmt::format("input {}", placer.inputs.size());
      return placer.inputs.emplace_back(Port{name, placer.add({like.type, like.shape, Input{}})})
          .value;
    };
    const auto handOver = [&](ValueId id) {
      graph_.outputs.push_back({fmt::format("for the placer {}", placer.inputs.size()), id});
      return addInput(graph_[id]);
    };
    for (const Starts& it : starts_) {
      const Value stored = graph_[it.stored];
      const Expr gap = cast(it.length, Int32) - graph_.at(it.stored, axesOf(stored.shape));
      graph_.outputs.push_back({fmt::format("gaps {}", graph_.outputs.size()),
                                graph_.add({Int32, stored.shape, Map{gap}, stored.origins})});
    }
    const auto given = mapped(starts_, [&](const Starts& it) { return handOver(it.stored); });

    std::vector<Append> inserted;
    std::vector<ValueId> fresh;
    for (size_t which = 0; which < bindings_.size(); ++which) {
      if (!hasStart(appends_[which])) continue;
      Append& append = *appends_[which];
      const auto starts = startsOf(append);
      const Value present = graph_[append.present];
      if (!append.hasFixedSize)
        require(equal(present.shape[append.dimension], starts->length + append.count()));
      fresh.push_back(
          graph_.add({present.type, append.shape, Map{append.element}, present.origins}));
      append.element = graph_.at(fresh.back(), axesOf(append.shape));
      const ValueId part = handOver(addStored(bindings_[which], append.shape, append.element));
      addInput({bindings_[which].type, graph_[append.past].shape});
      addPlacement(placer, append, bindings_[which], part,
                   starts->from(given[starts - starts_.begin()]), starts->length);
      inserted.emplace_back(append).start = starts->from(starts->stored);
    }
    takeNewKeysLast(graph_, inserted, fresh);
    tidy(placer);
    return placer;
  }

  void require(const Expr& adds) {
    if (isTrue(adds) || std::ranges::count(graph_.requirements, adds, &Requirement::condition) > 0)
      return;
    graph_.requirements.push_back(
        {adds, "the total length is not that of the cache and the new tokens"});
  }

  /// A value that holds `element`, which is over axesOf(shape), as the state is stored.
  ValueId addStored(const StateBinding& binding, const Shape& shape, const Expr& element) {
    const Value present = graph_[graph_.outputs[binding.output].value];
    const Shape stored = inLayout(shape, binding);
    Exprs indices(shape.size());
    for (const Expr& position : axesOf(stored)) indices[binding.layout[position.id()]] = position;
    return graph_.add({binding.type,
                       stored,
                       Map{substitute(element, axesOf(shape), indices)},
                       present.origins,
                       {},
                       {.narrowed = binding.type != present.type}});
  }

  Renewal arrangePorts(const StateBinding& binding, const std::optional<Append>& append) {
    if (!binding.grows && !append) return Renewal::Whole;
    ValueId& output = graph_.outputs[binding.output].value;
    Renewal renewal = Renewal::Whole;
    if (!append) {
      const Shape shape = graph_[output].shape;
      output = addStored(binding, shape, graph_.at(output, axesOf(shape)));
    } else if (append->hasFixedSize) {
      output = addStored(binding, replaced(append->shape, append->dimension, 0),
                         zeroOf(append->element.type()));
      renewal = Renewal::Placed;
    } else {
      output = addStored(binding, append->shape, append->element);
      renewal = hasStart(append) ? Renewal::AppendedOrPlaced : Renewal::Appended;
    }
    Value& past = graph_[graph_.inputs[binding.input].value];
    past.type = binding.type;
    if (binding.grows.value_or(0) != 0) past.layout = binding.layout;
    return renewal;
  }

  Graph& graph_;
  const StateBindings& bindings_;
  std::vector<std::optional<Append>> appends_;  ///< By binding
  std::vector<Starts> starts_;
};

}  // namespace

bool hasStartFromData(const Graph& graph, const StateBindings& bindings) {
  return std::ranges::any_of(bindings, [&](const StateBinding& binding) {
    const ValueId past = graph.inputs[binding.input].value;
    for (int dimension = 0; dimension < std::ssize(graph[past].shape); ++dimension) {
      const auto append = findAppend(graph, past, graph.outputs[binding.output].value, dimension);
      if (append && append->start.defined()) return true;
    }
    return false;
  });
}

InPlace appendInPlace(Graph& graph, const StateBindings& bindings, const Arithmetic& arithmetic) {
  if (bindings.empty()) return {};
  if (hasStartFromData(graph, bindings)) {
    // The layers then share their starts, and there are Attentions to reorder.
    Refusals refusals;
    simplify(graph);
    tidy(graph);
    recogniseAttention(graph, arithmetic, refusals);
    tidy(graph);
  }
  return Rewriter(graph, bindings).run();
}

}  // namespace smalti::internal::engine
