#include <algorithm>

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

}  // namespace

void normalisePrimitives(Graph& graph) {
  for (Value& value : graph.values) {
    Definition& definition = value.definition;
    if (const auto* conv = std::get_if<Conv>(&definition); conv && tilesItsInput(graph, *conv)) {
      definition = asContract(graph, *conv);
    }
    if (auto* contract = std::get_if<Contract>(&definition)) assignRoles(graph, *contract);
    if (const auto* contract = std::get_if<Contract>(&definition);
        contract && varying(contract->k).empty() && isFloat(value.type) &&
        contract->left.type() == computeType(value.type)) {
      const Expr term = multiplyAdd(contract->left, contract->right, contract->bias);
      definition = Map{substitute(term, contract->k, asIndices(contract->k))};
    }
    if (const auto* reduce = std::get_if<Reduce>(&definition);
        reduce && varying(reduce->inner).empty()) {
      definition = Map{substitute(reduce->body, reduce->inner, asIndices(reduce->inner))};
    }
  }
}

}  // namespace smalti::internal::engine
