#include <algorithm>

#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

constexpr double largestRepeated = 16;

/// Whether a Map is worth computing again in each reader: a cast or a scale of one input, say.
/// A Map of a computed value is not, since it can be an epilogue there.
bool isWorthRepeating(const Graph& graph, const Expr& body) {
  const Exprs loads = collect(body, Op::Load);
  return loads.size() == 1 && is<Input>(graph[loads[0].id()]) && isCheap(body) &&
         treeSize(body) <= largestRepeated;
}

/// Whether `source` is a better thing to store than the wide sums of the quantised matmul that it
/// reads. Those are stored if `reader` does not become that matmul's epilogue.
bool narrowsSums(const Graph& graph, const Value& source, const Value& reader) {
  const auto isQuantised = [&](ValueId id) {
    return isMatmul(graph[id]) &&
           (graph[id].type == ElementType::Int32 || byteOperandOf(graph[id]));
  };
  if (std::ranges::none_of(operandsOf(source.definition), isQuantised)) return false;
  const auto bringsProduct = [&](ValueId id) {
    return isMatmul(graph[id]) ||
           (is<Map>(graph[id]) && bytesOf(graph[id].type) > 1 && readsMatmul(graph, graph[id]));
  };
  return bytesOf(source.type) == 1 || is<Reduce>(reader) ||
         std::ranges::count_if(operandsOf(reader.definition), bringsProduct) > 1;
}

/// Whether a body over `points` points reads each element of `source` about once. A broadcast, a
/// pooling window or a stencil does not, and would repeat the work.
bool readsOnce(const Value& source, const Expr& load, int loadsOfSource, double points) {
  if (loadsOfSource > 1) return false;
  if (points <= typicalSize(elementsOf(source))) return true;
  // Both sides of a concatenation or a padding are evaluated everywhere.
  return !isTrue(load.mask()) && isCheap(std::get<Map>(source.definition).body);
}

/// Has an Attention compute a mask that is broadcast together from smaller tensors, as a causal one
/// is with the padding, instead of loading it.
void inlineMasks(const Graph& graph, Attention& attention) {
  attention.score = replaceLoads(attention.score, [&](const Expr& load) {
    const Value& source = graph[load.id()];
    if (!is<Map>(source) || !isPlainLoad(load) || !contains(load, attention.query)) return load;
    const Expr element = inlineLoad(graph, load);
    const Exprs parts = collect(element, Op::Load);
    const auto isSmall = [&](const Expr& part) {
      return isPlainLoad(part) &&
             typicalSize(elementsOf(graph[part.id()])) * 2 <= typicalSize(elementsOf(source));
    };
    const bool pays = isCheap(element) && parts.size() <= 2 &&
                      std::ranges::all_of(parts, isSmall) &&
                      treeSize(element) <= 4 * largestRepeated;
    return pays && keepsChecks(load, element) ? asRead(source, withoutFusing(element), true) : load;
  });
}

}  // namespace

void inlineMaps(Graph& graph) {
  const auto readers = readersOf(graph);
  std::vector<bool> repeatable(graph.values.size());
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    Value& value = graph[id];
    if (auto* attention = std::get_if<Attention>(&value.definition)) inlineMasks(graph, *attention);
    if ((!is<Map>(value) && !is<Reduce>(value)) || isRoll(value)) continue;
    const double points = typicalSize(elementsOf(value) * countOf(innerAxesOf(value.definition)));

    forEachBody(value.definition, [&](Expr& body) {
      auto loaded = mapped(collect(body, Op::Load), &Expr::id);
      std::ranges::sort(loaded);
      std::vector<ValueId> taken;
      const Expr inlined = replaceLoads(body, [&](const Expr& load) {
        const Value& source = graph[load.id()];
        // Codes stay a value, so that a kernel that must store something can store those.
        if (!is<Map>(source) || isRoll(source) || quantises(source)) return load;
        const auto [first, last] = std::equal_range(loaded.begin(), loaded.end(), load.id());
        const bool windowed = is<Reduce>(value) && points > typicalSize(elementsOf(source));
        const bool shared = readers[load.id()].size() > 1 && !repeatable[load.id()];
        if (!dequantises(graph, source) &&
            (windowed || shared || !readsOnce(source, load, last - first, points) ||
             narrowsSums(graph, source, value))) {
          return load;
        }
        const Expr element = inlineLoad(graph, load);
        if (!keepsChecks(load, element)) return load;
        taken.push_back(load.id());
        const bool copied = readers[load.id()].size() > 1 || last - first > 1;
        return asRead(source, copied ? withoutFusing(element) : element, copied);
      });
      if (!isManageable(inlined)) return;
      body = inlined;
      for (const ValueId source : taken) {
        if (readers[source].size() > 1) continue;
        // The longer list is the one that moves, so that a chain takes linear time.
        if (graph[source].origins.size() >= value.origins.size()) {
          std::swap(value.origins, graph[source].origins);
        }
        addOrigins(value, graph[source].origins);
      }
    });
    if (const auto* map = std::get_if<Map>(&value.definition)) {
      repeatable[id] = isWorthRepeating(graph, map->body);
    }
  }
}

}  // namespace smalti::internal::engine
