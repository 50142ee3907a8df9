// The sum of two GEMMs by weights is one GEMM of their operands side by side:
//
//   a @ u + b @ v  ==  concat(a, b) @ concat(u, v)
//
// That ends a ResNet's block whose shortcut is a 1x1 convolution, the downsample. The shortcut's
// results are then neither stored nor loaded again, and the kernels that compute a and b store them
// side by side.

#include <algorithm>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

/// Fewer results than this stay in the L2 cache, and their two GEMMs can run side by side.
constexpr int64_t fewestResults = 4 << 20;

/// A GEMM by weights over one axis of K, if `value` is that or a strided 1x1 convolution.
std::optional<Contract> asGemm(const Graph& graph, const Value& value) {
  std::optional<Contract> found;
  if (const auto* contract = std::get_if<Contract>(&value.definition)) found = *contract;
  const auto* conv = std::get_if<Conv>(&value.definition);
  const auto picksPixels = [](const Window& it) {
    return it.tap.extent() == 1 && it.padding == 0 &&
           isTrue((it.output.extent() - 1) * it.stride < it.input.extent());
  };
  if (conv && conv->groups == 1 && std::ranges::all_of(conv->windows, picksPixels))
    found = asContract(graph, *conv);
  const bool suits = found && found->batch.empty() && found->n.size() == 1 &&
                     found->k.size() == 1 && isPlainLoad(found->left) &&
                     !dequantises(graph, graph[found->left.id()]) &&
                     hasFloatWeights(graph, found->right) && isStatic(found->right) &&
                     !value.numerics.exact && !value.numerics.wide;
  return suits ? found : std::nullopt;
}

/// Whether the results that are saved outweigh the copies of the operands. Each row must also stay
/// aligned.
bool pays(const Contract& first, const Contract& second, Regime& regime) {
  const auto depth = (first.k[0].extent() + second.k[0].extent()).integer();
  return depth && knownMultiple(first.k[0].extent()) % 8 == 0 && *depth % 8 == 0 &&
         isTrue(first.n[0].extent() >= *depth) &&
         regime.reaches(countOf(joined({first.m, first.n})), fewestResults);
}

ValueId merge(Graph& graph, Value sum, const Contract& first, const Contract& second) {
  const Expr &column = first.n[0], &split = first.k[0].extent();
  const Expr k = axis(first.k[0].id(), split + second.k[0].extent());
  const auto sideBySide = [&](Expr Contract::* operand, const Expr& position) {
    return guardedWhere(position < split, substitute(first.*operand, first.k, {position}),
                        substitute(second.*operand, second.k, {position - split}));
  };
  // The joined operand has K where the sum has its columns.
  Value operand = sum;
  operand.shape[column.id()] = k.extent();
  Exprs indices = axesOf(operand.shape);
  operand.definition = Map{sideBySide(&Contract::left, indices[column.id()])};
  indices[column.id()] = k;
  sum.definition = Contract{.m = first.m,
                            .n = first.n,
                            .k = {k},
                            .left = graph.at(graph.add(operand), indices),
                            .right = sideBySide(&Contract::right, k),
                            .bias = first.bias + second.bias};
  return graph.add(sum);
}

}  // namespace

void mergeSummedGemms(Graph& graph, const Arithmetic& arithmetic, Regime& regime) {
  const auto readers = readersOf(graph);
  for (ValueId id = 0; id < std::ssize(readers); ++id) {
    const auto* map = std::get_if<Map>(&graph[id].definition);
    if (!map || map->body.op() != Op::Add || graph[id].numerics.exact) continue;
    Value sum = graph[id];
    const Exprs terms = map->body.operands(), axes = axesOf(sum.shape);
    // Only 16-bit GEMMs are so fast that their results' trip through memory matters.
    const auto gemmOf = [&](const Expr& term) -> std::optional<Contract> {
      if (term.op() != Op::Load || readers[term.id()].size() > 1) return std::nullopt;
      const Value& source = graph[term.id()];
      const bool fits = source.shape == sum.shape && source.type == sum.type && isMatmul(source) &&
                        term == graph.at(term.id(), axes) &&
                        bytesOf(arithmetic.operandType(graph, source)) == 2;
      return fits ? asGemm(graph, source) : std::nullopt;
    };
    const auto first = gemmOf(terms[0]), second = gemmOf(terms[1]);
    if (!first || !second || terms[0] == terms[1] || first->n != second->n ||
        !pays(*first, *second, regime))
      continue;
    for (const Expr& term : terms) addOrigins(sum, graph[term.id()].origins);
    const ValueId merged = merge(graph, sum, *first, *second);
    graph[id].definition = Map{graph.at(merged, axes)};
  }
}

}  // namespace smalti::internal::engine
