#include "engine/compiler/fusion/stages/stages.h"

#include <algorithm>
#include <bit>

#include "codegen/templates/gpu/matmul/gemm.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// Filters count as pruned if one in so many of their weights is zero, which chance does not do.
constexpr int64_t mostWeightsPerZero = 256;
constexpr int64_t sampledFeatures = 16;

TensorSource constantsOf(const Graph& graph, const Stage& stage) {
  return [&](int buffer) {
    return std::get<Constant>(graph[stage.buffers[buffer].value].definition).tensor;
  };
}

/// For each of the first `columns` columns and each four weights along its depth, a bit for each
/// that is not zero.
Tensor patternOf(const Graph& graph, const Stage& stage, const Expr& columns) {
  const auto& contract = std::get<Contract>(stage.anchor);
  const Exprs axes = axesOf({columns, ceilDivide(countOf(contract.k), 4)});
  const Point column = Point().within(contract.batch, 0).within(contract.n, axes[0]);
  Expr bits = integerConstant(ElementType::UInt8, 0);
  for (int next = 0; next < 4; ++next) {
    const Expr weight = column.at(contract.k, axes[1] * 4 + next).orZero(contract.right);
    bits = bits + cast(!equal(weight, 0), ElementType::UInt8) * (1 << next);
  }
  return tabulate(ElementType::UInt8, axes, bits, constantsOf(graph, stage));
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

bool isSparse(const Graph& graph, const Stage& stage) {
  // One column shows most weights to be dense.
  if (!hasTwoInFour(patternOf(graph, stage, 1))) return false;
  const auto& contract = std::get<Contract>(stage.anchor);
  const Tensor pattern = patternOf(graph, stage, countOf(contract.n));
  return hasTwoInFour(pattern) && readsEveryInput(pattern, *countOf(contract.k).integer());
}

bool hasPrunedFilters(const Graph& graph, const Stage& stage) {
  const auto* conv = std::get_if<Conv>(&stage.anchor);
  if (!conv || stage.result.type() != ElementType::Float32 || !isPackable(stage, conv->weight))
    return false;
  const Exprs depth = conv->depth();
  const auto features = conv->feature.extent().integer(), length = countOf(depth).integer();
  if (!features || !length || *features == 0 || *length == 0 || conv->groups != 1) return false;
  const int64_t sampled = std::min(*features, sampledFeatures);
  const Exprs axes = axesOf({sampled, *length});
  const Point point =
      Point().with(conv->feature, axes[0] * (*features / sampled)).within(depth, axes[1]);
  const Tensor isZero =
      tabulate(ElementType::UInt8, axes, cast(equal(point(conv->weight), 0), ElementType::UInt8),
               constantsOf(graph, stage));
  return std::ranges::count(isZero.as<uint8_t>(), 1) * mostWeightsPerZero >= isZero.elements();
}

}  // namespace

void findSparseWeights(FusedModel& model, const Target& target) {
  for (Kernel& each : model.kernels) {
    Stage& stage = each.stages[0];
    const auto mark = [&](const Expr& weights, Sparsity sparsity) {
      for (const Expr& read : collect(weights, Op::Load))
        stage.buffers[read.id()].sparsity = sparsity;
    };
    if (!target.isGpu() && hasPrunedFilters(model.graph, stage))
      mark(std::get<Conv>(stage.anchor).weight, Sparsity::Pruned);
    const auto* contract = std::get_if<Contract>(&stage.anchor);
    if (target.hasSparseMma() && contract && bytesOf(stage.operandType) == 2 &&
        isFloat(stage.operandType) && asDense(stage) &&
        feedOf(stage, {*contract}) == Feed::Copied && isSparse(model.graph, stage)) {
      mark(contract->right, Sparsity::TwoInFour);
    }
  }
}

}  // namespace smalti::internal::engine
