#include "engine/compiler/paging/one_token.h"

#include <algorithm>

#include "engine/compiler/paging/check_causality.h"
#include "engine/compiler/paging/decoder_inputs.h"
#include "engine/compiler/paging/replace_axes.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "ops/library/common/support.h"

namespace smalti::internal::engine {
namespace {

constexpr int64_t usualContext = 2048;

/// Builds a graph again with other sizes, and with formulas in place of its mask and positions.
class Rebuilder {
 public:
  Rebuilder(const Graph& source, Expr position) : source_(source), position_(std::move(position)) {
    for (const Port& port : source.inputs) {
      const InputRole role = roleOf(port.name);
      const Shape& shape = source[port.value].shape;
      const auto free = std::ranges::count(shape, Op::Symbol, &Expr::op);
      if (free != (role == InputRole::Mask || role == InputRole::Past ? 1 : 0)) {
        unsupported("input \"{}\" is {} for one token, and should have {}", port.name,
                    toString(shape), free == 0 ? "a free length" : "no other free size");
      }
      for (const Expr& size : shape) {
        if (size.op() == Op::Symbol)
          define(size, role == InputRole::Mask ? position_ + 1 : position_);
      }
    }
  }

  Graph run() {
    for (ValueId id = 0; id < std::ssize(source_.values); ++id) arrays_.push_back(rebuilt(id));
    for (const Port& port : source_.outputs) builder_.output(port.name, arrays_[port.value]);
    Graph graph = builder_.finish();
    for (const auto& [condition, message] : source_.requirements)
      graph.requirements.push_back({substitute(condition, symbols_, sizes_), message});
    std::ranges::stable_partition(
        graph.inputs, [](const Port& it) { return roleOf(it.name) == InputRole::Tokens; });
    return graph;
  }

 private:
  void define(const Expr& name, const Expr& size) {
    const size_t known = std::ranges::find(symbols_, name) - symbols_.begin();
    if (known < symbols_.size()) {
      if (sizes_[known] == size) return;
      unsupported("the attention mask is as long as the past, and does not cover the new token");
    }
    symbols_.push_back(name);
    sizes_.push_back(size);
    // The importer has made some of the operators' requirements into bounds.
    const auto [low, high] = name.bounds();
    builder_.require((size >= low) & (size <= high), "{} must be from {} to {}", name.name(), low,
                     high);
  }

  Array rebuilt(ValueId id) {
    Value value = source_[id];
    if (is<Conv>(value) || is<RoutineCall>(value))
      unsupported("{} cannot be part of a decoder with a paged KV cache", labelOf(source_, id));
    replaceSymbols(value, symbols_, sizes_);
    builder_.setOrigin(value.origins.empty() ? "" : value.origins.front());
    if (is<Input>(value)) return input(*std::ranges::find(source_.inputs, id, &Port::value), value);
    if (const auto* constant = std::get_if<Constant>(&value.definition))
      return builder_.constant(constant->tensor);
    forEachBody(value.definition, [&](Expr& body) { body = withFormulas(body); });
    if (Expr body = elementOf(value); body.defined())
      return builder_.map(value.type, value.shape, [&](const Exprs&) { return body; });
    Array array = builder_.add(value.type, value.shape, value.definition);
    if (value.numerics.wide) builder_.keepWide(array);
    if (value.numerics.roundsToBytes) builder_.permitBytes(array);
    return array;
  }

  Array input(const Port& port, const Value& value) {
    const InputRole role = roleOf(port.name);
    if (role == InputRole::Tokens || role == InputRole::Past)
      return builder_.input(port.name, value.type, value.shape);
    return builder_.map(value.type, value.shape, [&](const Exprs&) {
      return role == InputRole::Positions ? position_ : Expr(role == InputRole::Mask ? 1 : 0);
    });
  }

  Expr withFormulas(const Expr& body) const {
    const Expr inlined = replaceLoads(body, [&](const Expr& read) {
      const Expr element = arrays_[read.id()](indicesOf(read));
      if (element.op() == Op::Load)
        return load(element.id(), read.type(), indicesOf(read), read.mask());
      return guardedWhere(read.mask(), element, zeroOf(read.type()));
    });
    // Only the check of an Int64 can be proved needless.
    return rewrite(inlined, [](const Expr& node) {
      if (node.op() != Op::CheckedIndex || has(node.operand(0), Op::Load)) return node;
      return checkedIndex(cast(node.operand(0), ElementType::Int64), node.operand(1), node.mask());
    });
  }

  /// The body of a Map, or of one that the value amounts to: a sum or a running sum of one integer,
  /// or a Scatter that replaces every element in order, as PyTorch's `mask[..., :n] = x` does.
  static Expr elementOf(const Value& value) {
    if (const auto* map = std::get_if<Map>(&value.definition)) return map->body;
    const auto repeated = [&](Combiner combiner, const Expr& term, const Expr& count) {
      if (!term.integer() || !isTrue(count > 0)) return Expr();
      if (combiner == Combiner::Minimum || combiner == Combiner::Maximum) return term;
      const bool adds = combiner == Combiner::Sum && isInteger(value.type);
      return adds ? term * cast(count, value.type) : Expr();
    };
    if (const auto* it = std::get_if<Reduce>(&value.definition))
      return repeated(it->combiner, it->body, countOf(it->inner));
    if (const auto* it = std::get_if<Scan>(&value.definition))
      return repeated(it->combiner, it->body, it->along + 1);
    const auto* it = std::get_if<Scatter>(&value.definition);
    if (it == nullptr || it->combiner || it->place != asIndices({it->update})[0]) return {};
    const Exprs places =
        part(axesOf(value.shape), it->batch.size(), value.shape.size() - it->slice.size());
    if (countOf(places) != it->update.extent()) return {};
    return substitute(it->element, {it->update}, {flat(places)});
  }

  const Graph& source_;
  Expr position_;
  Exprs symbols_, sizes_;
  GraphBuilder builder_;
  Arrays arrays_;
};

/// The graph's requirements, and the checks of the indices that depend on the position alone.
std::vector<Requirement> conditionsOf(const Graph& graph) {
  std::vector<Requirement> conditions;
  const auto add = [&](const Expr& condition, const std::string& message) {
    if (!isTrue(condition) &&
        std::ranges::count(conditions, condition, &Requirement::condition) == 0)
      conditions.push_back({condition, message});
  };
  for (const auto& [condition, message] : graph.requirements) add(condition, message);
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
    forEachBody(graph[id].definition, [&](const Expr& body) {
      for (const Expr& check : collect(body, Op::CheckedIndex)) {
        const Expr index = cast(check.operand(0), ElementType::Index);
        if (has(index, Op::Cast) || has(index, Op::Axis) || has(index, Op::CheckedIndex)) continue;
        add((index >= 0) & (index < check.operand(1)),
            fmt::format("{} reads a table of {} positions", labelOf(graph, id),
                        toString(check.operand(1))));
      }
    });
  }
  return conditions;
}

int64_t contextOf(const OneToken& unlimited, int64_t wanted) {
  const std::vector<Requirement> conditions = conditionsOf(unlimited.graph);
  const int64_t end = conditions.empty() ? 0 : wanted > 0 ? wanted : mostPositions;
  SymbolValues symbols;
  for (int64_t& position = symbols[unlimited.position.name()]; position < end; ++position) {
    for (const auto& [condition, message] : conditions) {
      if (evaluate(condition, symbols) != 0) continue;
      if (position < 2)
        unsupported("the decoder cannot take a token at position {}: {}", position, message);
      if (wanted == 0) return position;
      invalidInput("a context of {} tokens is asked for, and the model takes {}: {}", wanted,
                   position, message);
    }
  }
  return wanted > 0 ? wanted : usualContext;
}

OneToken withContext(const Graph& graph, int64_t length) {
  const Expr position = symbol("position", {0, length - 1});
  return {Rebuilder(graph, position).run(), position};
}

}  // namespace

OneToken traceOneToken(const importers::OnnxModel& exported, int64_t contextLength) {
  const importers::OnnxModel model = exported.withPlainCaches();
  const int64_t most = contextLength > 0 ? contextLength : mostPositions;
  const Graph imported = importDecoder(model, {0, most - 1}, 1);
  // Once the context's length is known, the checks and the clamps of positions fall away.
  OneToken step = withContext(imported, contextOf(withContext(imported, most), contextLength));
  step.graph.requirements.clear();
  checkCausality(model);
  return step;
}

}  // namespace smalti::internal::engine
