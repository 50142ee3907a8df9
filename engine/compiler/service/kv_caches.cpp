#include "engine/compiler/service/kv_caches.h"

#include <algorithm>
#include <unordered_map>

#include "engine/compiler/passes/analysis/queries.h"

namespace smalti::internal::engine {
namespace {

/// How many views and casts may lie round the concatenation.
constexpr int longestChain = 8;

bool isMapOf(const Graph& graph, ValueId id, ValueId input, int steps) {
  if (steps == 0 || !is<Map>(graph[id])) return false;
  return std::ranges::any_of(operandsOf(graph[id].definition), [&](ValueId operand) {
    return operand == input || isMapOf(graph, operand, input, steps - 1);
  });
}

/// An element of `present`, with the Maps between it and `past` inlined.
Expr elementOf(const Graph& graph, ValueId present, ValueId past) {
  Expr element = graph.at(present, axesOf(graph[present].shape));
  for (int step = 0; step < longestChain; ++step) {
    const Expr next = replaceLoads(element, [&](const Expr& load) {
      return isMapOf(graph, load.id(), past, longestChain) ? inlineLoad(graph, load) : load;
    });
    if (next == element) break;
    element = next;
  }
  return element;
}

/// Replaces each of `starts`, which are CheckedIndex nodes, under whatever masks it occurs.
Expr withStartsKnown(const Expr& root, const Exprs& starts, const Exprs& known) {
  const auto unmasked = [](const Expr& node) {
    if (node.op() != Op::Load && node.op() != Op::CheckedIndex) return node;
    Exprs operands = node.operands();
    operands.back() = boolean(true);
    return withOperands(node, std::move(operands));
  };
  return rewrite(root, [&](const Expr& node) {
    if (node.op() != Op::CheckedIndex) return node;
    const auto found = std::ranges::find(starts, rewrite(node, unmasked));
    return found == starts.end() ? node : known[found - starts.begin()];
  });
}

/// How the present is the past and more.
struct Append {
  Expr count;
  /// Where the model would put the new part, if that comes from data, as each sequence's length
  /// does in GroupQueryAttention. It is taken to be the end of the past.
  Expr start;
};

class Rewriter {
 public:
  Rewriter(Graph& graph, bool padded) : graph_(graph), padded_(padded) {}

  bool rewrite(const StateBinding& binding) {
    const ValueId past = graph_.inputs[binding.input].value;
    Port& port = graph_.outputs[binding.output];
    Shape shape = graph_[port.value].shape;
    const int grows = *binding.grows;
    const Expr length = graph_[past].shape[grows];
    const Exprs axes = axesOf(shape);
    Expr element = elementOf(graph_, port.value, past);

    const std::optional<Append> append = findAppend(element, shape, past, grows);
    if (append && append->start.defined()) {
      element = withStartsKnown(element, {append->start}, {length});
      assumeStart(*append, length, shape[grows]);
    }
    if (append) shape[grows] = append->count;
    const Shape stored =
        mapped(binding.layout, [&](const int dimension) { return shape[dimension]; });
    Exprs indices(axes.size());
    for (const Expr& position : axesOf(stored)) indices[binding.layout[position.id()]] = position;
    if (append) indices[grows] = indices[grows] + length;

    port.value = graph_.add({binding.type,
                             stored,
                             Map{substitute(element, axes, indices)},
                             graph_[port.value].origins,
                             {},
                             {.narrowed = binding.type != graph_[past].type}});
    graph_[past].type = binding.type;
    if (grows != 0) graph_[past].layout = binding.layout;
    return append.has_value();
  }

  /// Puts each assumption to use throughout the graph, and has the run check it.
  void finish() {
    if (starts_.empty()) return;
    for (Value& value : graph_.values)
      forEachBody(value.definition,
                  [&](Expr& body) { body = withStartsKnown(body, starts_, ends_); });
    std::vector<std::pair<Shape, Expr>> checks;
    for (size_t which = 0; which < starts_.size(); ++which) {
      const Exprs axes = collect(starts_[which], Op::Axis);
      const Shape shape = extentsOf(axes);
      const Expr holds = substitute(equal(starts_[which], ends_[which]), axes, axesOf(shape));
      const auto same = std::ranges::find(checks, shape, &std::pair<Shape, Expr>::first);
      if (same == checks.end()) {
        checks.emplace_back(shape, holds);
      } else {
        same->second = same->second & holds;
      }
    }
    for (const auto& [shape, holds] : checks) {
      const Expr index = checkedIndex(cast(holds, ElementType::Int32) - 1, 2);
      const ValueId check =
          graph_.add({ElementType::Int32,
                      shape,
                      Map{cast(index, ElementType::Int32)},
                      {"the check that each sequence fills its cache, which holds no padding"}});
      graph_.outputs.push_back({"check", check});
    }
  }

 private:
  std::optional<Append> findAppend(const Expr& element, const Shape& shape, ValueId past,
                                   int grows) const {
    Shape before = graph_[past].shape;
    const Expr length = before[grows];
    if (length.integer() == 0) return Append{shape[grows]};
    const Exprs earlier = axesOf(before);
    before[grows] = shape[grows];
    if (before != shape || !isRequired(shape[grows] > length)) return std::nullopt;
    const auto keepsPast = [&](const Expr& body) {
      return substitute(body, axesOf(shape), earlier) == graph_.at(past, asIndices(earlier));
    };
    if (keepsPast(element)) return Append{shape[grows] - length};
    if (padded_) return std::nullopt;
    for (const Expr& start : collect(element, Op::CheckedIndex)) {
      // Its extent leaves room for the new part.
      const Expr count = shape[grows] + 1 - start.operand(1);
      if (isTrue(count > 0) && keepsPast(withStartsKnown(element, {start}, {length})))
        return Append{count, start};
    }
    return std::nullopt;
  }

  bool isRequired(const Expr& condition) const {
    return isTrue(condition) ||
           std::ranges::count(graph_.requirements, condition, &Requirement::condition) > 0;
  }

  void assumeStart(const Append& append, const Expr& length, const Expr& total) {
    if (const Expr adds = equal(total, length + append.count); !isRequired(adds)) {
      graph_.requirements.push_back(
          {adds, "the total length is not that of the cache and the new tokens"});
    }
    if (std::ranges::count(starts_, append.start) > 0) return;
    starts_.push_back(append.start);
    ends_.push_back(length);
  }

  Graph& graph_;
  bool padded_;
  Exprs starts_;
  Exprs ends_;
};

}  // namespace

std::vector<bool> growInPlace(Graph& graph, const StateBindings& bindings, bool padded) {
  Rewriter rewriter(graph, padded);
  std::vector<bool> appends;
  for (const StateBinding& binding : bindings)
    appends.push_back(binding.grows && rewriter.rewrite(binding));
  rewriter.finish();
  tidy(graph);
  return appends;
}

bool pinDecode(importers::Specialisation& specialisation, const importers::Declarations& declared,
               const StateBindings& bindings, TensorViews inputs) {
  enum class Role : uint8_t { Ordinary, OfState, Growing };
  std::unordered_map<Expr, Role> roles;
  for (const StateBinding& binding : bindings) {
    for (const Expr& size : declared[binding.input].shape) roles[size] = Role::OfState;
  }
  bool empty = false, single = false;
  for (const StateBinding& binding : bindings) {
    if (!binding.grows) continue;
    roles[declared[binding.input].shape[*binding.grows]] = Role::Growing;
    empty |= inputs[binding.input].shape[*binding.grows] == 0;
    single |= binding.growsByOne;
  }

  const auto forEachFreeSize = [&](const auto& visit) {
    for (size_t input = 0; input < inputs.size(); ++input) {
      const Shape& shape = declared[input].shape;
      if (shape.size() != inputs[input].shape.size()) continue;
      for (size_t k = 0; k < shape.size(); ++k) {
        if (!shape[k].integer()) visit(declared[input], k, roles[shape[k]], inputs[input].shape[k]);
      }
    }
  };
  forEachFreeSize([&](const importers::Declaration&, size_t, Role role, int64_t size) {
    single |= role == Role::Ordinary && size == 1;
  });
  const bool decodes = single && !empty;
  forEachFreeSize([&](const importers::Declaration& input, size_t k, Role role, int64_t size) {
    const bool stays = role == Role::OfState || (role == Role::Ordinary && size == 1);
    if (size != 0 && !(decodes && stays)) return;
    std::vector<Bounds>& limits = specialisation.shapes[input.name];
    while (limits.size() < input.shape.size())
      limits.push_back(input.shape[limits.size()].bounds());
    // A size outside the caller's limits is left for the graph to refuse.
    if (size == 0 || (size >= limits[k].low && size <= limits[k].high)) limits[k] = {size, size};
  });
  return decodes;
}

}  // namespace smalti::internal::engine
