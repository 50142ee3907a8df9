#include <algorithm>

#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

/// Whether the windows lie side by side inside the input, as a 1x1 filter's or a patch's do. Those
/// over a computed value must also cover it, or its kernel could not store the patches.
bool tilesItsInput(const Graph& graph, const Conv& conv) {
  const bool mayLeaveAMargin = readsAnInput(graph, conv);
  const auto tiles = [&](const Window& it) {
    const Expr& outputs = it.output.extent();
    return it.tap.extent().integer() == it.stride && (it.dilation == 1 || it.stride == 1) &&
           it.padding.integer() == 0 &&
           (mayLeaveAMargin ? isTrue(outputs <= it.input.extent() / it.stride)
                            : outputs * it.stride == it.input.extent());
  };
  return conv.groups == 1 && std::ranges::all_of(conv.windows, tiles);
}

/// Drops the taps at either end of a window that only ever lie over the padding, as most of a
/// dilated filter's do on a small image.
void dropIdleTaps(const Graph& graph, Conv& conv) {
  Conv trimmed = conv;
  for (Window& it : trimmed.windows) {
    const auto inputs = it.input.extent().integer(), outputs = it.output.extent().integer(),
               taps = it.tap.extent().integer(), padding = it.padding.integer();
    if (!inputs || !outputs || !taps || !(padding >= 0)) continue;
    const int64_t before = std::max<int64_t>(*padding - (*outputs - 1) * it.stride, 0);
    const int64_t first = std::min(before + it.dilation - 1, *padding) / it.dilation,
                  end = std::min(*taps, (*inputs + *padding + it.dilation - 1) / it.dilation);
    if (end <= first || end - first == *taps) continue;
    const Expr tap = axis(it.tap.id(), end - first);
    trimmed.weight = substitute(trimmed.weight, {it.tap}, {tap + first});
    it.tap = tap;
    it.padding = *padding - first * it.dilation;
  }
  if (trimmed.depth() == conv.depth() || !hasFloatWeights(graph, conv.weight) ||
      !isStatic(conv.weight) || conv.weight.type() != ElementType::Float32) {
    return;
  }
  if (finiteWeightsOf(graph, conv, collect(conv.weight, Op::Axis))) conv = std::move(trimmed);
}

void assignRoles(const Graph& graph, Contract& contract) {
  if (overConstants(graph, contract.left) && !overConstants(graph, contract.right) &&
      !has(contract.bias, Op::Axis)) {
    std::swap(contract.left, contract.right);
    std::swap(contract.m, contract.n);
  }
  std::erase_if(contract.batch, [&](const Expr& position) {
    if (contains(contract.right, position)) return false;
    contract.m.push_back(position);
    return true;
  });
  std::ranges::sort(contract.m, {}, &Expr::id);
}

/// Whether each matrix would fill at most 1/32 of the smallest tile of an MMA, so that dot products
/// from the L1 cache are faster.
bool isTiny(const Graph& graph, const Value& value, const Contract& it) {
  constexpr int64_t mostResults = 64, fewestMatrices = 256, longestSum = 2048;
  return isFloat(value.type) && it.left.type() == computeType(value.type) &&
         it.bias == zeroOf(value.type) && !overConstants(graph, it.right) &&
         isTrue(countOf(joined({it.m, it.n})) <= mostResults) &&
         typicalCount(it.batch) >= fewestMatrices && typicalCount(it.k) <= longestSum;
}

}  // namespace

void normalisePrimitives(Graph& graph, const Arithmetic& arithmetic) {
  for (Value& value : graph.values) {
    Definition& definition = value.definition;
    if (auto* conv = std::get_if<Conv>(&definition)) {
      dropIdleTaps(graph, *conv);
      if (tilesItsInput(graph, *conv)) definition = asContract(graph, *conv);
    }
    if (auto* contract = std::get_if<Contract>(&definition)) assignRoles(graph, *contract);
    if (const auto* contract = std::get_if<Contract>(&definition);
        contract && varying(contract->k).empty() && isFloat(value.type) &&
        contract->left.type() == computeType(value.type)) {
      const Expr term = multiplyAdd(contract->left, contract->right, contract->bias);
      definition = Map{substitute(term, contract->k, asIndices(contract->k))};
    }
    if (const auto* it = std::get_if<Contract>(&definition);
        it && arithmetic.mmaUnits && isTiny(graph, value, *it)) {
      definition = Reduce{Combiner::Sum, it->k, it->left * it->right};
    }
    if (const auto* reduce = std::get_if<Reduce>(&definition);
        reduce && varying(reduce->inner).empty()) {
      definition = Map{substitute(reduce->body, reduce->inner, asIndices(reduce->inner))};
    }
  }
}

}  // namespace smalti::internal::engine
