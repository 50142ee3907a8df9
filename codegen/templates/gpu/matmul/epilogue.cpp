#include "codegen/templates/gpu/matmul/epilogue.h"

#include <algorithm>

namespace smalti::internal::codegen {
namespace {

/// Up to this many results for each thread, what the epilogue reads is fetched before the matmul.
constexpr int64_t mostKeptResults = 32;

/// `value` at `point`. A load that is the same down a `column` is not masked row by row, so that
/// one serves all the rows.
Expr sharingColumnLoads(const Gemm& gemm, const Expr& value, const Point& point,
                        const Point& column) {
  Exprs masked, shared;
  for (const Expr& read : collect(value, Op::Load)) {
    if (containsAny(read, gemm.m) || has(read, Op::Variable) || point(read).op() != Op::Load)
      continue;
    masked.push_back(point(read));
    shared.push_back(column(read));
  }
  return substitute(point(value), masked, shared);
}

}  // namespace

Expr pipelinableEpilogueLoad(const Stage& stage, const Gemm& gemm, const Exprs& values) {
  Expr found;
  for (const Expr& read : nodesOf(values, Op::Load)) {
    if (gemm.halo == 0 && containsAny(read, gemm.m) &&
        isCopyable(stage, {read, gemm.batch, gemm.m, gemm.n}))
      found = read;
  }
  return found;
}

Epilogue::Epilogue(Builder& b, const Problem& problem, const Gemm& gemm, const Tiling& tiling,
                   GemmBand& band, const Expr& firstPlace, const Expr& j)
    : b_(b),
      gemm_(gemm),
      column_(band.atColumn(firstPlace + j)),
      point_(band.atResult(firstPlace + j)) {
  const Exprs values = mapped(gemm.outputs, &Output::value);
  const int64_t threads = tiling.warps * problem.target.warpThreads;
  if (tiling.pipelinesEpilogue) {
    const Expr load = pipelinableEpilogueLoad(problem.stage, gemm, values);
    pipelined_ =
        band.pipelineEpilogue(load, b.newAxis(1), firstPlace, j, std::max(tiling.consumers, 2));
    point_ = point_.with(load, substitute(pipelined_, {j}, {band.columnAt(j)}));
  } else if (tiling.m * tiling.n / tiling.splitK <= mostKeptResults * threads) {
    point_ = keepLoads(b, problem.stage, values, point_);
  }
}

void Epilogue::store() {
  if (pipelined_.defined()) b_.advance(pipelined_);
  for (const Output& output : gemm_.outputs) {
    b_.store(output.buffer, point_(output.offset),
             sharingColumnLoads(gemm_, output.value, point_, column_), point_.valid);
  }
  if (pipelined_.defined()) b_.release(pipelined_);
}

bool hasNarrowResults(const Stage& stage, const Gemm& gemm) {
  return std::ranges::all_of(gemm.outputs, [&](const Output& output) {
    const ElementType type = stage.buffers[output.buffer].type;
    return type != computeType(type) || (bytesOf(type) == 1 && bytesOf(stage.operandType) <= 2);
  });
}

}  // namespace smalti::internal::codegen
