#include "engine/compiler/paging/find_append.h"

#include <algorithm>

#include "engine/compiler/passes/analysis/queries.h"
#include "ops/library/common/support.h"

namespace smalti::internal::engine {
namespace {

/// How many views and casts may lie round a concatenation.
constexpr int longestChain = 8;

bool isMapOf(const Graph& graph, ValueId id, const std::vector<ValueId>& sources, int steps) {
  if (steps == 0 || !is<Map>(graph[id])) return false;
  return std::ranges::any_of(operandsOf(graph[id].definition), [&](ValueId operand) {
    return std::ranges::count(sources, operand) > 0 || isMapOf(graph, operand, sources, steps - 1);
  });
}

bool isRequired(const Graph& graph, const Expr& condition) {
  return isTrue(condition) ||
         std::ranges::count(graph.requirements, condition, &Requirement::condition) > 0;
}

}  // namespace

Expr readingDirectly(const Graph& graph, Expr root, const std::vector<ValueId>& sources) {
  for (int step = 0; step < longestChain; ++step) {
    const Expr next = replaceLoads(root, [&](const Expr& load) {
      return isMapOf(graph, load.id(), sources, longestChain) ? inlineLoad(graph, load) : load;
    });
    if (next == root) break;
    root = next;
  }
  return root;
}

Expr withStarts(const Expr& root, const Exprs& starts, const Exprs& known) {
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

std::optional<Append> findAppend(const Graph& graph, ValueId past, ValueId present, int dimension) {
  const Shape &before = graph[past].shape, &after = graph[present].shape;
  if (graph[past].type != graph[present].type || before.size() != after.size()) return std::nullopt;
  const Expr &length = before[dimension], &total = after[dimension];
  const bool hasFixedSize = total == length;
  const bool isEmpty = length.integer() == 0;
  if (!isEmpty && (replaced(before, dimension, total) != after ||
                   !(hasFixedSize || isRequired(graph, total > length))))
    return std::nullopt;

  const Exprs axes = axesOf(after), earlier = axesOf(before);
  const Expr element = readingDirectly(graph, graph.at(present, axes), {past});
  const auto at = [&](const Expr& body, const Expr& position) {
    return substitute(body, {axes[dimension]}, {position});
  };
  const auto newPart = [&](const Expr& count, const Expr& body, const Expr& first) {
    return Append{past, present, dimension, replaced(after, dimension, count),
                  at(body, axis(dimension, count) + first)};
  };
  if (isEmpty) return newPart(total, element, 0);
  const Expr old = asIndices(earlier)[dimension], kept = graph.at(past, asIndices(earlier));
  if (!hasFixedSize && at(element, old) == kept) return newPart(total - length, element, length);

  // The algebra knows no relation between two unknowns, so each case names their difference.
  const Expr unknown = symbol("a cache's start", {0, Bounds::unbounded});
  const Expr distance = symbol("the distance from it", {0, Bounds::unbounded});
  for (const Expr& start : collect(element, Op::CheckedIndex)) {
    const Expr count = total + 1 - start.operand(1);  // Its extent leaves room for the new part
    if (!isTrue(start.mask()) || contains(start, axes[dimension]) || !isTrue(count > 0) ||
        (!hasFixedSize && isTrue(!equal(total, length + count))))
      continue;
    const Expr general = withStarts(element, {start}, {unknown});
    const Expr own = asIndices(axes)[dimension];
    const Expr beforeIt = substitute(at(general, old), {unknown}, {old + 1 + distance});
    const Expr afterIt = substitute(general, {unknown}, {own - count - distance});
    if (beforeIt != kept || afterIt != (hasFixedSize ? kept : zeroOf(element.type()))) continue;
    Append append = newPart(count, general, unknown);
    append.element = substitute(append.element, {unknown}, {start});
    append.start = start;
    append.hasFixedSize = hasFixedSize;
    return append;
  }
  return std::nullopt;
}

}  // namespace smalti::internal::engine
