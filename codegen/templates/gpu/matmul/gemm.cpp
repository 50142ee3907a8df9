#include "codegen/templates/gpu/matmul/tiling.h"
#include "ops/expr/expr_walk.h"
#include "ops/support/error.h"

namespace smalti::codegen {
namespace {

/// Up to this many results for each thread, what the epilogue reads is fetched before the product.
constexpr int64_t mostKeptResults = 32;

std::string nameOf(const Problem& problem, const Product& product, const Tiling& tiling) {
  const auto option = [](const char* word, int value) {
    return value > 1 ? fmt::format("_{}{}", word, value) : "";
  };
  return fmt::format("{}_{}x{}x{}_w{}_s{}{}{}{}{}{}{}", product.taps.empty() ? "matmul" : "conv",
                     tiling.rows, tiling.columns, stepDepthOf(problem, product), tiling.warps,
                     tiling.stages, option("teams", tiling.teams), option("split", tiling.split),
                     option("stack", tiling.stack), tiling.streamsEpilogue ? "_streamed" : "",
                     tiling.persistent ? "_persistent" : "",
                     tiling.tensorFloatGroups ? "_groups" : "");
}

bool isOfRows(const Kernel& kernel, const Product& product, const Output& output) {
  return !kernel.rowSums.empty() && !contains(output.value, kernel.result) &&
         !containsAny(output.offset, product.columns);
}

/// `value` at `point`. A load that is the same down a `column` is not masked row by row, so that
/// one serves all the rows.
Expr sharingColumnLoads(const Product& product, const Expr& value, const Point& point,
                        const Point& column) {
  Exprs masked, shared;
  for (const Expr& read : collect(value, Op::Load)) {
    if (containsAny(read, product.rows) || !collect(read, Op::Variable).empty() ||
        point(read).op() != Op::Load)
      continue;
    masked.push_back(point(read));
    shared.push_back(column(read));
  }
  return substitute(point(value), masked, shared);
}

Program multiply(const Problem& problem, const Product& product, const Tiling& tiling) {
  const Kernel& kernel = problem.kernel;
  Builder b(kernel, nameOf(problem, product, tiling),
            {tiling.warps, tiling.teams, tiling.split * tiling.stack, tiling.persistent,
             tiling.tensorFloatGroups});
  const Exprs task = b.tasks({countOf(product.batch),
                              ceilDivide(countOf(product.rows), tiling.rows * tiling.stack),
                              ceilDivide(ProductBand::placesOf(problem, product), tiling.columns)});
  const Expr part = tiling.split > 1 ? b.rank() : 0;
  const Expr firstRow = (task[1] * tiling.stack + (tiling.stack > 1 ? b.rank() : 0)) * tiling.rows;
  const Expr firstPlace = task[2] * tiling.columns;
  const auto [i, j] = b.arange(tiling.rows, tiling.columns);

  ProductBand band(b, problem, product, task[0], firstRow, i);
  const Expr steps = ProductBand::stepsOf(problem, product) / tiling.split;
  const Expr step = b.newAxis(steps);
  band.streamOperands(step, part * steps + step, firstPlace, j, tiling.stages);

  Point biased = band.atColumn(firstPlace + j);
  biased.valid = biased.valid & equal(part, 0);
  const Expr sums = b.tile({i, j}, biased.orZero(product.bias));

  const int64_t width = tiling.columns / tiling.split;
  const Expr share = tiling.split > 1 ? b.tile({i, b.arange(width)}, sums.type()) : sums;
  const Expr place = firstPlace + part * width + share.operand(1);
  Point result = band.atResult(place);
  const Exprs values = valuesOf(product.outputs);
  Expr streamed;
  if (tiling.streamsEpilogue) {
    const Expr load = streamableEpilogueLoad(kernel, product, values);
    streamed = band.streamEpilogue(load, b.newAxis(1), firstPlace, j, std::max(tiling.teams, 2));
    result = result.with(load, substitute(streamed, {j}, {band.columnAt(j)}));
  } else if (tiling.rows * width <= mostKeptResults * tiling.warps * problem.target.warpThreads) {
    result = keepLoads(b, kernel, values, result);
  }

  const Exprs rowSums = band.multiply(sums, part * steps, steps);
  if (tiling.split > 1) b.sumAcrossCluster(share, sums, rowSums);
  // Every task of a band has its rows' sums, and the first stores what follows from them.
  Point row = Point().at(product.rows, firstRow + i);
  row.valid = row.valid & equal(task[2], 0) & equal(part, 0);
  for (size_t index = 0; index < rowSums.size(); ++index) {
    row = row.with(kernel.rowSums[index].result, rowSums[index]);
    result = result.with(kernel.rowSums[index].result, rowSums[index]);
  }

  if (streamed.defined()) b.advance(streamed);
  bool narrow = true;
  for (const Output& output : product.outputs) {
    const ElementType type = kernel.buffers[output.buffer].type;
    if (isOfRows(kernel, product, output)) {
      storeOutput(b, output, row);
    } else {
      const Point point = result.with(kernel.result, share);
      b.store(output.buffer, point(output.offset),
              sharingColumnLoads(product, output.value, point, band.atColumn(place)), point.valid);
      narrow &=
          type != computeType(type) || (bytesOf(type) == 1 && bytesOf(kernel.operandType) <= 2);
    }
  }
  if (streamed.defined()) b.release(streamed);
  Program program = b.finish(problem.sizes);
  // Statistics of 16-bit values are no better than those, however they are stored.
  program.narrowResults = narrow;
  return program;
}

}  // namespace

Candidates productCandidates(const Problem& problem, const Product& product) {
  if (problem.kernel.sequel) return chainCandidates(problem, product, *problem.kernel.sequel);
  Candidates found;
  for (const Tiling& tiling : tilingsOf(problem, product)) {
    found.push_back([=] { return multiply(problem, product, tiling); });
  }
  if (problem.kernel.sparse) {
    const Candidates sparse = sparseCandidates(problem, product);
    found.resize(std::min(found.size(), shortList - sparse.size()));
    found.insert(isSparseFaster(problem, product) ? found.begin() : found.end(), sparse.begin(),
                 sparse.end());
  }
  return found;
}

Candidates matmulCandidates(const Problem& problem) {
  return productCandidates(problem, productOf(problem));
}

}  // namespace smalti::codegen
