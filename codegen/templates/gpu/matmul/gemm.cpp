#include "codegen/templates/gpu/matmul/tiling.h"
#include "ops/expr/expr_walk.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// Up to this many results for each thread, what the epilogue reads is fetched before the matmul.
constexpr int64_t mostKeptResults = 32;

std::string nameOf(const Problem& problem, const Gemm& gemm, const Tiling& tiling) {
  const auto option = [](const char* word, int value) {
    return value > 1 ? fmt::format("_{}{}", word, value) : "";
  };
  return fmt::format(
      "{}_{}x{}x{}_w{}_s{}{}{}{}{}{}{}", gemm.taps.empty() ? "matmul" : "conv", tiling.rows,
      tiling.columns, tileKOf(problem, gemm), tiling.warps, tiling.stages,
      option("consumers", tiling.consumers), option("split", tiling.splitK),
      option("stack", tiling.stack), tiling.pipelinesEpilogue ? "_pipelined" : "",
      tiling.persistent ? "_persistent" : "", tiling.tensorFloatGroups ? "_groups" : "");
}

bool isOfRows(const Kernel& kernel, const Gemm& gemm, const Output& output) {
  return !kernel.rowSums.empty() && !contains(output.value, kernel.result) &&
         !containsAny(output.offset, gemm.columns);
}

/// `value` at `point`. A load that is the same down a `column` is not masked row by row, so that
/// one serves all the rows.
Expr sharingColumnLoads(const Gemm& gemm, const Expr& value, const Point& point,
                        const Point& column) {
  Exprs masked, shared;
  for (const Expr& read : collect(value, Op::Load)) {
    if (containsAny(read, gemm.rows) || !collect(read, Op::Variable).empty() ||
        point(read).op() != Op::Load)
      continue;
    masked.push_back(point(read));
    shared.push_back(column(read));
  }
  return substitute(point(value), masked, shared);
}

Program multiply(const Problem& problem, const Gemm& gemm, const Tiling& tiling) {
  const Kernel& kernel = problem.kernel;
  Builder b(kernel, nameOf(problem, gemm, tiling),
            {tiling.warps, tiling.consumers, tiling.splitK * tiling.stack, tiling.persistent,
             tiling.tensorFloatGroups});
  const Exprs task =
      b.tasks({countOf(gemm.batch), ceilDivide(countOf(gemm.rows), tiling.rows * tiling.stack),
               ceilDivide(GemmBand::placesOf(problem, gemm), tiling.columns)});
  const Expr part = tiling.splitK > 1 ? b.rank() : 0;
  const Expr firstRow = (task[1] * tiling.stack + (tiling.stack > 1 ? b.rank() : 0)) * tiling.rows;
  const Expr firstPlace = task[2] * tiling.columns;
  const auto [i, j] = b.arange(tiling.rows, tiling.columns);

  GemmBand band(b, problem, gemm, task[0], firstRow, i);
  const Expr steps = GemmBand::stepsOf(problem, gemm) / tiling.splitK;
  const Expr step = b.newAxis(steps);
  band.pipelineOperands(step, part * steps + step, firstPlace, j, tiling.stages);

  Point biased = band.atColumn(firstPlace + j);
  biased.valid = biased.valid & equal(part, 0);
  const Expr sums = b.tile({i, j}, biased.orZero(gemm.bias));

  const int64_t width = tiling.columns / tiling.splitK;
  const Expr share = tiling.splitK > 1 ? b.tile({i, b.arange(width)}, sums.type()) : sums;
  const Expr place = firstPlace + part * width + share.operand(1);
  Point result = band.atResult(place);
  const Exprs values = valuesOf(gemm.outputs);
  Expr pipelined;
  if (tiling.pipelinesEpilogue) {
    const Expr load = pipelinableEpilogueLoad(kernel, gemm, values);
    pipelined =
        band.pipelineEpilogue(load, b.newAxis(1), firstPlace, j, std::max(tiling.consumers, 2));
    result = result.with(load, substitute(pipelined, {j}, {band.columnAt(j)}));
  } else if (tiling.rows * width <= mostKeptResults * tiling.warps * problem.target.warpThreads) {
    result = keepLoads(b, kernel, values, result);
  }

  const Exprs rowSums = band.multiply(sums, part * steps, steps);
  if (tiling.splitK > 1) b.sumAcrossCluster(share, sums, rowSums);
  // Every task of a band has its rows' sums, and the first stores what follows from them.
  Point row = Point().at(gemm.rows, firstRow + i);
  row.valid = row.valid & equal(task[2], 0) & equal(part, 0);
  for (size_t index = 0; index < rowSums.size(); ++index) {
    row = row.with(kernel.rowSums[index].result, rowSums[index]);
    result = result.with(kernel.rowSums[index].result, rowSums[index]);
  }

  if (pipelined.defined()) b.advance(pipelined);
  bool narrow = true;
  for (const Output& output : gemm.outputs) {
    const ElementType type = kernel.buffers[output.buffer].type;
    if (isOfRows(kernel, gemm, output)) {
      storeOutput(b, output, row);
    } else {
      const Point point = result.with(kernel.result, share);
      b.store(output.buffer, point(output.offset),
              sharingColumnLoads(gemm, output.value, point, band.atColumn(place)), point.valid);
      narrow &=
          type != computeType(type) || (bytesOf(type) == 1 && bytesOf(kernel.operandType) <= 2);
    }
  }
  if (pipelined.defined()) b.release(pipelined);
  Program program = b.finish(problem.sizes);
  // Statistics of 16-bit values are no better than those, however they are stored.
  program.narrowResults = narrow;
  return program;
}

}  // namespace

Candidates gemmCandidates(const Problem& problem, const Gemm& gemm) {
  if (problem.kernel.sequel) return backToBackCandidates(problem, gemm, *problem.kernel.sequel);
  Candidates found;
  for (const Tiling& tiling : tilingsOf(problem, gemm)) {
    found.push_back([=] { return multiply(problem, gemm, tiling); });
  }
  if (problem.kernel.sparse) {
    const Candidates sparse = sparseCandidates(problem, gemm);
    found.resize(std::min(found.size(), shortList - sparse.size()));
    found.insert(isSparseFaster(problem, gemm) ? found.begin() : found.end(), sparse.begin(),
                 sparse.end());
  }
  return found;
}

Candidates matmulCandidates(const Problem& problem) {
  return gemmCandidates(problem, gemmOf(problem));
}

}  // namespace smalti::internal::codegen
