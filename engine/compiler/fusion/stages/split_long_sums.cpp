// Split-K through memory. With M = N = 64 and K = 524,288, one tile becomes
//
//   partial[p, i, j] = the sum over k < 4096 of left[i, 4096p + k] * right[4096p + k, j]
//   result[i, j] = bias[j] + the sum over p < 128 of partial[p, i, j]

#include <numeric>

#include "codegen/templates/common/access.h"
#include "codegen/templates/gpu/matmul/gemv.h"
#include "engine/compiler/fusion/stages/stages.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// Apart from the ids that any stage uses.
constexpr int pieceId = 700;
/// A piece of this K takes about as long as the launch that sums the pieces.
constexpr int64_t shortestPiece = 1024;
/// The template's own split-K has at most eight parts.
constexpr int64_t fewestPieces = 16;

/// They are equal, and keep the alignment of the operands' rows, so that TMA can still fetch them.
int64_t piecesFor(const Stage& stage, const Target& target) {
  const auto* it = std::get_if<Contract>(&stage.anchor);
  if (!it || it->k.size() != 1 || isGemv(stage)) return 1;
  const auto depth = it->k[0].extent().integer(), columns = countOf(it->n).integer();
  const Expr tiles =
      countOf(it->batch) * ceilDivide(countOf(it->m), 64) * ceilDivide(countOf(it->n), 64);
  if (!depth || columns.value_or(0) == 0) return 1;
  // Where rows may be many, their partial sums must be small beside the left operand.
  const int64_t most =
      std::min({2 * target.processors / std::max<int64_t>(tiles.bounds().low, 1),
                *depth / shortestPiece, tiles.integer() ? *depth : *depth / *columns / 32});
  const int64_t unit = std::gcd(*depth, bufferAlignment);
  for (int64_t pieces = most; pieces >= fewestPieces; --pieces) {
    if (*depth % (pieces * unit) == 0) return pieces;
  }
  return 1;
}

/// Leaves `stage` the partial sums, and gives the stage that finishes them.
Stage divideSum(Graph& graph, Stage& stage, const std::vector<std::string>& origins,
                int64_t pieces) {
  auto& it = std::get<Contract>(stage.anchor);
  const ElementType type = stage.result.type();
  const Expr piece = axis(pieceId, pieces), k = axis(it.k[0].id(), it.k[0].extent() / pieces);
  const Exprs results = varying(joined({it.batch, it.m, it.n})), all = joined({{piece}, results});
  const int buffer = std::ssize(stage.buffers);
  stage.buffers.push_back(
      {graph.add({type, {countOf(all)}, Map{zeroOf(type)}, origins}), type, countOf(all)});

  Stage finishing{.buffers = stage.buffers, .axes = results, .outputs = stage.outputs};
  finishing.anchor =
      Reductions{{piece}, {{Combiner::Sum, load(buffer, type, {flat(all)}), stage.result}}};
  for (Output& output : finishing.outputs)
    output.value = substitute(output.value, {stage.result}, {stage.result + it.bias});

  const Point inPiece = Point().with(it.k[0], piece * k.extent() + k);
  it = {joined({it.batch, {piece}}), it.m,        it.n, {k}, inPiece(it.left),
        inPiece(it.right),           zeroOf(type)};
  stage.axes.push_back(piece);
  stage.outputs = {{buffer, flat(all), stage.result}};
  return finishing;
}

}  // namespace

void splitLongSums(FusedModel& model, const Target& target) {
  if (!target.isGpu()) return;
  std::vector<Kernel> kernels;
  for (Kernel& kernel : model.kernels) {
    const int64_t pieces = kernel.stages.size() == 1 ? piecesFor(kernel.stages[0], target) : 1;
    if (pieces == 1) {
      kernels.push_back(std::move(kernel));
      continue;
    }
    const Stage finishing = divideSum(model.graph, kernel.stages[0], kernel.origins, pieces);
    kernels.push_back(kernelOf(std::move(kernel.stages), kernel.origins));
    kernels.push_back(kernelOf({finishing}, kernel.origins));
  }
  model.kernels = std::move(kernels);
}

}  // namespace smalti::internal::engine
