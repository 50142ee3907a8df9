#include "codegen/templates/product_tiling.h"
#include "ops/error.h"
#include "ops/expr_walk.h"

namespace smalti::codegen {
namespace {

/// Up to this many results for each thread, what the epilogue reads is fetched before the product.
constexpr int64_t mostKeptResults = 32;

std::string nameOf(const Problem& problem, const Product& product, const Tiling& tiling) {
  const auto option = [](const char* word, int value) {
    return value > 1 ? fmt::format("_{}{}", word, value) : "";
  };
  return fmt::format("{}_{}x{}x{}_w{}_s{}{}{}{}{}{}", product.taps.empty() ? "matmul" : "conv",
                     tiling.rows, tiling.columns, stepDepthOf(problem, product), tiling.warps,
                     tiling.stages, option("teams", tiling.teams), option("split", tiling.split),
                     option("stack", tiling.stack), tiling.streamsEpilogue ? "_streamed" : "",
                     tiling.persistent ? "_persistent" : "");
}

Program multiply(const Problem& problem, const Product& product, const Tiling& tiling) {
  const Kernel& kernel = problem.kernel;
  Builder b(kernel, nameOf(problem, product, tiling),
            {tiling.warps, tiling.teams, tiling.split * tiling.stack, tiling.persistent});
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
  Point result = band.atResult(firstPlace + part * width + share.operand(1));
  const Exprs values = valuesOf(product.outputs);
  Expr streamed;
  if (tiling.streamsEpilogue) {
    const Expr load = streamableEpilogueLoad(kernel, product, values);
    streamed = band.streamEpilogue(load, b.newAxis(1), firstPlace, j, std::max(tiling.teams, 2));
    result = result.with(load, substitute(streamed, {j}, {band.columnAt(j)}));
  } else if (tiling.rows * width <= mostKeptResults * tiling.warps * problem.target.warpThreads) {
    result = keepLoads(b, kernel, values, result);
  }

  band.multiply(sums, part * steps, steps);
  if (tiling.split > 1) b.sumAcrossCluster(share, sums);

  if (streamed.defined()) b.advance(streamed);
  for (const Output& output : product.outputs)
    storeOutput(b, output, result.with(kernel.result, share));
  if (streamed.defined()) b.release(streamed);
  return b.finish(problem.sizes);
}

}  // namespace

Candidates productCandidates(const Problem& problem, const Product& product) {
  if (problem.kernel.sequel) return chainCandidates(problem, product, *problem.kernel.sequel);
  Candidates found;
  for (const Tiling& tiling : tilingsOf(problem, product)) {
    found.push_back([=] { return multiply(problem, product, tiling); });
  }
  return found;
}

Candidates matmulCandidates(const Problem& problem) {
  return productCandidates(problem,
                           {std::get<Contract>(problem.kernel.anchor), {}, problem.kernel.outputs});
}

}  // namespace smalti::codegen
