#include "engine/compiler/fusion/stages/find_sparse_weights.h"

#include <algorithm>
#include <bit>

#include "codegen/templates/gpu/matmul/gemm.h"
#include "engine/compiler/fusion/stages/dense.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// Filters count as pruned if one in so many of their weights is zero, which chance does not do.
constexpr int64_t mostWeightsPerZero = 256;
constexpr int64_t sampledFeatures = 16;

TensorSource constantsOf(const Graph& graph, const Kernel& kernel) {
  return [&](int buffer) {
    return std::get<Constant>(graph[kernel.buffers[buffer].value].definition).tensor;
  };
}

/// For each of the first `columns` columns and each four weights along its depth, a bit for each
/// that is not zero.
Tensor patternOf(const Graph& graph, const Kernel& kernel, const Expr& columns) {
  const auto& contract = std::get<Contract>(kernel.anchor);
  const Exprs axes = axesOf({columns, ceilDivide(countOf(contract.depth), 4)});
  const Point column = Point().within(contract.batch, 0).within(contract.columns, axes[0]);
  Expr bits = integerConstant(ElementType::UInt8, 0);
  for (int next = 0; next < 4; ++next) {
    const Expr weight = column.at(contract.depth, axes[1] * 4 + next).orZero(contract.right);
    bits = bits + cast(!equal(weight, 0), ElementType::UInt8) * (1 << next);
  }
  return tabulate(ElementType::UInt8, axes, bits, constantsOf(graph, kernel));
}

bool hasTwoInFour(const Tensor& pattern) {
  return std::ranges::all_of(pattern.as<uint8_t>(),
                             [](uint8_t it) { return std::popcount(it) <= 2; });
}

/// Whether each tile of columns reads every input, as it must to notice a NaN among them.
bool readsEveryInput(const Tensor& pattern, int64_t depth) {
  const int64_t columns = pattern.shape()[0], quads = pattern.shape()[1];
  const std::span<const uint8_t> bits = pattern.as<uint8_t>();
  for (int64_t first = 0; first < columns; first += sparseTileColumns) {
    std::vector<uint8_t> read(quads);
    for (int64_t column = first; column < std::min(first + sparseTileColumns, columns); ++column) {
      for (int64_t quad = 0; quad < quads; ++quad) read[quad] |= bits[column * quads + quad];
    }
    int64_t count = 0;
    for (const uint8_t each : read) count += std::popcount(each);
    if (count < depth) return false;
  }
  return true;
}

bool isSparse(const Graph& graph, const Kernel& kernel) {
  // One column shows most weights to be dense.
  if (!hasTwoInFour(patternOf(graph, kernel, 1))) return false;
  const auto& contract = std::get<Contract>(kernel.anchor);
  const Tensor pattern = patternOf(graph, kernel, countOf(contract.columns));
  return hasTwoInFour(pattern) && readsEveryInput(pattern, *countOf(contract.depth).integer());
}

/// A zero weight hides a huge input from one output of a pixel while the other features show it.
/// Winograd's algorithm would spoil that output, and its check, which is by pixel, not notice.
bool hasPrunedFilters(const Graph& graph, const Kernel& kernel) {
  const auto* conv = std::get_if<Conv>(&kernel.anchor);
  if (!conv || kernel.result.type() != ElementType::Float32 || !isPackable(kernel, conv->weight))
    return false;
  Exprs depth{conv->groupChannel};
  for (const Window& window : conv->windows) depth.push_back(window.tap);
  const auto features = conv->feature.extent().integer(), length = countOf(depth).integer();
  if (!features || !length || *features == 0 || *length == 0 || conv->groups != 1) return false;
  const int64_t sampled = std::min(*features, sampledFeatures);
  const Exprs axes = axesOf({sampled, *length});
  const Point point =
      Point().with(conv->feature, axes[0] * (*features / sampled)).within(depth, axes[1]);
  const Tensor isZero =
      tabulate(ElementType::UInt8, axes, cast(equal(point(conv->weight), 0), ElementType::UInt8),
               constantsOf(graph, kernel));
  return std::ranges::count(isZero.as<uint8_t>(), 1) * mostWeightsPerZero >= isZero.elements();
}

}  // namespace

void findSparseWeights(FusedModel& model, const Target& target) {
  if (!target.isGpu()) {
    for (Kernel& kernel : model.kernels)
      kernel.numerics.exact |= hasPrunedFilters(model.graph, kernel);
  }
  if (target.mmaUnit != MmaUnit::Warpgroup) return;
  for (Kernel& kernel : model.kernels) {
    const auto* contract = std::get_if<Contract>(&kernel.anchor);
    kernel.sparse = contract && bytesOf(kernel.operandType) == 2 && isFloat(kernel.operandType) &&
                    !kernel.sequel && kernel.rowSums.empty() && asDense(kernel) &&
                    feedOf(kernel, {*contract}) == Feed::Copied && isSparse(model.graph, kernel);
  }
}

}  // namespace smalti::internal::engine
