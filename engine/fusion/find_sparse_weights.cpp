#include "engine/fusion/find_sparse_weights.h"

#include <algorithm>

#include "codegen/templates/product.h"
#include "engine/fusion/dense.h"
#include "ops/interpreter.h"

namespace smalti::engine {
namespace {

using namespace codegen;

/// Whether the first `columns` columns have at most two weights in every four.
bool isSparse(const Graph& graph, const Kernel& kernel, const Expr& columns) {
  const auto& contract = std::get<Contract>(kernel.anchor);
  const Exprs axes = axesOf({columns, ceilDivide(countOf(contract.depth), 4)});
  const Point column = Point().within(contract.batch, 0).within(contract.columns, axes[0]);
  Expr zeros = integerConstant(ElementType::UInt8, 0);
  for (int next = 0; next < 4; ++next) {
    const Expr weight = column.at(contract.depth, axes[1] * 4 + next).orZero(contract.right);
    zeros = zeros + cast(equal(weight, 0), ElementType::UInt8);
  }
  const Tensor counts = tabulate(ElementType::UInt8, axes, zeros, [&](int buffer) {
    return std::get<Constant>(graph[kernel.buffers[buffer].value].definition).tensor;
  });
  return std::ranges::min(counts.as<uint8_t>()) >= 2;
}

}  // namespace

void findSparseWeights(FusedModel& model, const Target& target) {
  if (target.matrixUnit != MatrixUnit::Warpgroup) return;
  for (Kernel& kernel : model.kernels) {
    const auto* contract = std::get_if<Contract>(&kernel.anchor);
    // One column shows most weights to be dense.
    kernel.sparse = contract && bytesOf(kernel.operandType) == 2 && isFloat(kernel.operandType) &&
                    !kernel.sequel && kernel.rowSums.empty() && asDense(kernel) &&
                    feedOf(kernel, {*contract}) == Feed::Copied &&
                    isSparse(model.graph, kernel, 1) &&
                    isSparse(model.graph, kernel, countOf(contract->columns));
  }
}

}  // namespace smalti::engine
