// A GEMM as dot products: vectors run along K, and each result is summed across its lanes at the
// end. It suits columns that are too few to fill a vector, and rows that are too few to repay the
// copying of a right operand into panels.

#include <fmt/core.h>

#include <algorithm>

#include "codegen/templates/common/traversal.h"
#include "codegen/templates/cpu/common/parts.h"
#include "codegen/templates/cpu/matmul/gemm.h"
#include "codegen/templates/cpu/matmul/orientation.h"

namespace smalti::internal::codegen::cpu {
namespace {

/// In vectors. A shorter sum takes less time than adding up its lanes.
constexpr int64_t shortestSum = 8;
/// In vectors. Deeper sums are made in parts, since rounding errors grow with the length of a sum.
constexpr int64_t longestSum = 2048;
/// With more, the copy of the right operand takes less time than reading it for every four rows.
constexpr int64_t mostRows = 8;

bool isAlongDepth(const Expr& operand, const Contract& contract, int64_t mostStride = 1) {
  if (operand.op() != Op::Load || !isTrue(operand.mask())) return false;
  const Expr k = axis(-1, countOf(contract.k));
  const auto stride = strideOf(Point().within(contract.k, k)(operand.operand(0)), k);
  return stride && stride->integer() >= 1 && stride->integer() <= mostStride;
}

Program dotProducts(const Problem& problem, const Contract& contract, bool packs) {
  const auto& [stage, target, sizes] = problem;
  const ElementType type = stage.result.type();
  const Expr rows = countOf(contract.m), columns = countOf(contract.n), depth = countOf(contract.k);
  const auto evenly = [&](const Expr& count, int64_t most) {
    return divideUp(mostOf(count, sizes), divideUp(mostOf(count, sizes), most));
  };
  const int64_t side = target.vectorRegisters < 32 ? 3 : 4, lanes = lanesOf(target, type);
  const int64_t height = evenly(rows, side), width = evenly(columns, side);
  const int64_t vectors = std::clamp<int64_t>(8 / (height * width), 1, 4);

  Builder b(stage, fmt::format("dot_products_{}x{}", height, width));
  const double fetch = mostOf(depth, sizes) * bytesOf(type) * cyclesPerFarByte;
  const auto sideOf = [&](const Expr& count, int64_t unit) {
    return Side{divideUp(mostOf(count, sizes), unit), INT64_MAX, unit * fetch};
  };
  const Block block = chooseBlock(
      target, sizeOf(contract.batch, sizes), sideOf(rows, height), sideOf(columns, width),
      static_cast<double>(height * width * mostOf(depth, sizes)) / lanes);
  const Expr rowTiles = ceilDivide(rows, height), columnTiles = ceilDivide(columns, width);
  const Cut bands(b, problem, rowTiles, block.rows), strips(b, problem, columnTiles, block.columns);
  const Exprs task = b.tasks({countOf(contract.batch), bands.blocks, strips.blocks});
  const Share down = bands[task[1]], across = strips[task[2]];
  Expr right = contract.right;
  if (packs) {
    const Exprs axes = joined({axesIn({right}, contract.batch), contract.n, contract.k});
    right = b.load(b.pack(type, axes, right), flat(axes));
  }

  const Exprs tile = b.arange({height, width, vectors * lanes});
  const auto multiply = [&](const Expr& rowTile, const Expr& columnTile) {
    const Point point = Point()
                            .within(contract.batch, task[0])
                            .within(contract.m, rowOf(down.first + rowTile, tile[0], rows))
                            .within(contract.n, rowOf(across.first + columnTile, tile[1], columns));
    const Expr totals = b.tile({tile[0], tile[1]}, point(contract.bias));
    b.loop(ceilDivide(depth, longestSum * lanes), [&](const Expr& step) {
      const Share part(depth, longestSum * lanes, step);
      const Expr sums = b.tile(tile, zeroOf(type));
      sweep(b, part.count, tile[2], [&](const Expr& k, const Expr& inside) {
        const Point here = point.within(contract.k, part.first + k).onlyIf(inside);
        b.assign(sums, multiplyAdd(here(contract.left), here(right), sums));
      });
      b.assign(totals, totals + b.reduce(Combiner::Sum, sums, {tile[2]}));
    });
    storeOutputs(b, stage, point, totals);
  };
  // The smaller operand stays in cache while the larger streams past it.
  forEachTile(b, down.count, across.count, mostOf(rows, sizes) > mostOf(columns, sizes), multiply,
              [](const Expr&) {});
  return b.finish(sizes);
}

}  // namespace

Candidates dotProductGemm(const Problem& problem, const Contract& original) {
  const auto& [stage, target, sizes] = problem;
  const Contract contract = inMemoryOrder(problem, original);
  const int64_t lanes = lanesOf(target, stage.result.type());
  if (!isFloat(stage.result.type()) || sizeOf(contract.k, sizes) < shortestSum * lanes ||
      !isAlongDepth(contract.left, contract))
    return {};
  // How weights are packed may not depend on the bucket.
  const bool packs =
      isPackable(stage, contract.right) && countOf(joined({contract.n, contract.k})).integer();
  const bool fewColumns = sizeOf(contract.n, sizes) <= lanes / 2;
  const bool suits =
      packs ? fewColumns
            : isAlongDepth(contract.right, contract, fewColumns ? longestShuffledStride : 1) &&
                  (fewColumns || sizeOf(contract.m, sizes) <= mostRows);
  if (!suits) return {};
  return {[=] { return dotProducts(problem, contract, packs); }};
}

}  // namespace smalti::internal::codegen::cpu
