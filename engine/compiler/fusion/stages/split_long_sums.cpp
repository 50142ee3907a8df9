// Split-K through memory. With M = N = 64 and K = 524,288, one tile becomes
//
//   partial[p, i, j] = the sum over k < 4096 of left[i, 4096p + k] * right[4096p + k, j]
//   result[i, j] = bias[j] + the sum over p < 128 of partial[p, i, j]
//
// The pieces are equal, and keep the alignment of the operands' rows, so that TMA can still fetch
// them. Where no such pieces make up K, the rest of it is a GEMM of its own.

#include "codegen/templates/common/access.h"
#include "codegen/templates/gpu/matmul/gemm.h"
#include "codegen/templates/gpu/matmul/gemv.h"
#include "engine/compiler/fusion/stages/stages.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// Apart from the ids that any stage uses.
constexpr int pieceId = 700;
struct Limits {
  int64_t shortestPiece;  ///< It takes about as long as the launch that sums the pieces
  int64_t fewestPieces;   ///< Fewer are left to the template's own split-K
  int64_t blocksOnSm;
};
/// On an H100, eight pieces are up to a third faster than a cluster of eight, which cannot use
/// every SM. A block that gathers its tiles waits for memory at every step.
constexpr Limits whenCopied{1024, 8, 2}, whenGathered{256, 8, 4};

/// The K of each piece, or zero for a stage that stays whole.
int64_t pieceFor(const Stage& stage, const Target& target, Regime& regime) {
  const auto* it = std::get_if<Contract>(&stage.anchor);
  if (!it || it->k.size() != 1 || isGemv(stage) || hasPackedWeights(stage)) return 0;
  const Expr& k = it->k[0].extent();
  const auto [shortestPiece, fewestPieces, blocksOnSm] =
      feedOf(stage, Gemm{*it}) == Feed::Computed ? whenGathered : whenCopied;
  const auto tilesOf = [&](int64_t side) {
    return countOf(it->batch) * ceilDivide(countOf(it->m), side) * ceilDivide(countOf(it->n), side);
  };
  // A tile of 128 by 128 takes the place of two of 64 by 64.
  const Expr tiles = minimum(tilesOf(64), tilesOf(128) * 2);
  const int64_t blocks = blocksOnSm * target.processors;
  if (!regime.reaches(k, fewestPieces * shortestPiece) ||
      regime.reaches(tiles, blocks / fewestPieces + 1)) {
    return 0;
  }
  const int64_t depth = regime.magnitudeOf(k);
  const int64_t most =
      std::min(blocks / std::max<int64_t>(regime.magnitudeOf(tiles), 1), depth / shortestPiece);
  if (most < fewestPieces) return 0;
  // The rest of K runs on few SMs, so it is made as short as can be.
  const int64_t shortest = roundUp(divideUp(depth, most), bufferAlignment);
  int64_t best = shortest;
  for (int64_t length = shortest; length < 2 * shortest; length += bufferAlignment) {
    if (depth % length < depth % best) best = length;
  }
  return best;
}

/// The stages that compute the partial sums, and then the one that finishes them.
std::vector<Stage> divideSum(Graph& graph, Stage whole, const std::vector<std::string>& origins,
                             int64_t length) {
  const Contract it = std::get<Contract>(whole.anchor);
  const ElementType type = whole.result.type();
  const Expr& depth = it.k[0].extent();
  const bool even = depth % length == 0;
  const Expr equal = axis(pieceId, (even ? depth : maximum(depth - 1, 0)) / length);
  const Expr piece = axis(pieceId, equal.extent() + (even ? 0 : 1));
  const Exprs results = varying(joined({it.batch, it.m, it.n})), all = joined({{piece}, results});
  const int buffer = std::ssize(whole.buffers);
  whole.buffers.push_back(
      {graph.add({type, {countOf(all)}, Map{zeroOf(type)}, origins}), type, countOf(all)});

  const auto partialSums = [&](const Exprs& batch, const Expr& number, const Expr& extent) {
    const Expr k = axis(it.k[0].id(), extent);
    const Point inPiece = Point().with(it.k[0], number * length + k);
    Stage stage = whole;
    stage.anchor = Contract{joined({it.batch, batch}), it.m,        it.n, {k}, inPiece(it.left),
                            inPiece(it.right),         zeroOf(type)};
    stage.axes = joined({whole.axes, batch});
    stage.outputs = {{buffer, number * countOf(results) + flat(results), whole.result}};
    return stage;
  };
  std::vector<Stage> stages{partialSums({equal}, equal, length)};
  if (!even)
    stages.push_back(partialSums({}, equal.extent(), minimum((depth - 1) % length + 1, depth)));

  Stage finishing{.buffers = whole.buffers, .axes = results, .outputs = whole.outputs};
  finishing.anchor =
      Reductions{{piece}, {{Combiner::Sum, load(buffer, type, {flat(all)}), whole.result}}};
  for (Output& output : finishing.outputs)
    output.value = substitute(output.value, {whole.result}, {whole.result + it.bias});
  stages.push_back(std::move(finishing));
  return stages;
}

}  // namespace

void splitLongSums(FusedModel& model, const Target& target) {
  if (!target.isGpu()) return;
  std::vector<Kernel> kernels;
  for (Kernel& kernel : model.kernels) {
    const int64_t length =
        kernel.stages.size() == 1 ? pieceFor(kernel.stages[0], target, model.regime) : 0;
    if (length == 0) {
      kernels.push_back(std::move(kernel));
      continue;
    }
    for (const Stage& stage : divideSum(model.graph, kernel.stages[0], kernel.origins, length))
      kernels.push_back(kernelOf({stage}, kernel.origins));
  }
  model.kernels = std::move(kernels);
}

}  // namespace smalti::internal::engine
