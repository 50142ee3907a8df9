// A matmul by 4- or 8-bit weights whose model lets it round the activations to bytes. A task rounds
// each block of its rows to x = step * byte, with the block's largest magnitude as 127 steps. Then
//
//   sum x * (code - zero) * scale  =  (sum byte * code - zero * sum byte) * (step * scale)
//
// and one instruction adds four products to each lane of the first sum.

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "codegen/backends/cpu/dot.h"
#include "codegen/templates/cpu/matmul/code_panels.h"
#include "codegen/templates/cpu/matmul/gemm.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::cpu {
namespace {

using enum ElementType;

constexpr int largestByte = 127;
constexpr int64_t wordsPerLine = cacheLineBytes / wordBytes;
/// Enough that fetching the weights again for the next task's rows costs nothing.
constexpr int64_t mostTaskRows = 64;
/// A row has two vectors of integer sums and two of floats. With 6 or 8 rows Zen 5 was slower.
constexpr int64_t mostRowsInTile = 4;
/// How far ahead a GEMV fetches.
constexpr int64_t prefetchedWords = 1024;

struct Schedule {
  int64_t rows;
  int64_t vectors;   ///< Of a tile; they divide a panel's
  int64_t rowTiles;  ///< Of a task
  int64_t panels;    ///< Of a task
};

/// A task's rows, in scratch memory.
struct RoundedRows {
  int bytes;   ///< [row][block][k], in the order of positionOf()
  int steps;   ///< [row][block]
  int totals;  ///< [row][block]: the sum of the bytes, times what the caller asked for
};

/// A mask leaves every second 4-bit code of a word as a byte, so the even ones come first.
Expr positionOf(const Expr& k, const Quantised& weights) {
  return weights.bits == 8 ? k : k / 8 * 8 + k % 4 * 2 + k / 4 % 2;
}

RoundedRows roundRows(Builder& b, const Contract& anchor, const CodePanels& panels,
                      const Expr& rows, int64_t mostRows, const Expr& factor,
                      const std::function<Point(const Expr&)>& rowAt) {
  const int64_t length = panels.weights.block, blocks = mostRows * panels.blocks;
  const RoundedRows rounded{b.scratch(Int8, blocks * length), b.scratch(Float32, blocks),
                            b.scratch(factor.type(), blocks)};
  const Expr k = b.arange(length);
  b.loop(rows, [&](const Expr& row) {
    b.loop(panels.blocks, [&](const Expr& block) {
      const Expr position = block * length + positionOf(k, panels.weights);
      const Expr x = b.tile({k}, rowAt(row).at(anchor.k, position).orZero(anchor.left));
      // As integers, magnitudes keep their order, and NaNs come last.
      const Expr largest = b.reduce(Combiner::Maximum, bitcast(x, Int32) & INT32_MAX, {k});
      const Expr peak =
          bitcast(maximum(largest, std::bit_cast<int32_t>(FLT_MIN * largestByte)), Float32);
      // Adding this leaves the nearest integer in the low bits.
      const float rounder = 0x1.8p23F;
      const Expr shifted = multiplyAdd(x, largestByte / peak, realConstant(Float32, rounder));
      const Expr bytes = b.keep(bitcast(shifted, Int32) - std::bit_cast<int32_t>(rounder));
      const Expr place = row * panels.blocks + block;
      b.store(rounded.bytes, place * length + k, cast(bytes, Int8));
      b.store(rounded.steps, place, peak * (1.0 / largestByte));
      b.store(rounded.totals, place,
              cast(b.reduce(Combiner::Sum, bytes, {k}), factor.type()) * factor);
    });
  });
  return rounded;
}

Program roundedContract(const Problem& problem, const Schedule& schedule, int bits) {
  const auto& anchor = std::get<Contract>(problem.stage.anchor);
  const int64_t columns = schedule.vectors * lanesOf(problem.target, Float32);
  Builder b(problem.stage, fmt::format("contract_{}bit_int8_{}x{}_r{}", bits, schedule.rows,
                                       columns, schedule.rowTiles));
  const CodePanels panels(b, problem);
  const Quantised& weights = panels.weights;
  const int64_t taskRows = schedule.rowTiles * schedule.rows, parts = panels.width / columns;
  const Cut across(b, problem, panels.count, schedule.panels);
  const Exprs task = b.tasks({across.blocks, ceilDivide(countOf(anchor.m), taskRows)});
  const Share ownPanels = across[task[0]];
  const Share ownRows(countOf(anchor.m), taskRows, task[1]);
  const Expr rowTiles = schedule.rowTiles == 1 ? 1 : ceilDivide(ownRows.count, schedule.rows);
  const auto rowAt = [&](const Expr& row) {
    return Point().within(anchor.batch, 0).at(anchor.m, ownRows.first + row);
  };

  // One whole zero point for all the weights is taken off in integers, where the sums start.
  const double zero = weights.zero.real().value_or(NAN);
  const bool startsAtZero = zero == std::round(zero) && std::abs(zero) <= UINT8_MAX;
  const Expr factor = startsAtZero ? integerConstant(Int32, -static_cast<int64_t>(zero))
                                   : realConstant(Float32, -1);
  const RoundedRows rows =
      roundRows(b, anchor, panels, rowTiles * schedule.rows, taskRows, factor, rowAt);

  const Exprs tile = b.arange(std::vector{schedule.rows, columns});
  const Expr k = b.arange(weights.block), position = positionOf(k, weights);
  const int64_t blockLines = panels.wordsPerBlock * panels.width / wordsPerLine;
  const Expr lines = ceilDivide(blockLines / parts, maximum(rowTiles, 1));
  const auto multiply = [&](const Expr& panel, const Expr& rowTile, const Expr& part) {
    const Expr row = rowTile * schedule.rows + tile[0], column = part * columns + tile[1];
    const Expr sums = b.tile(tile, realConstant(Float32, 0));
    b.loop(panels.blocks, [&](const Expr& block) {
      const Expr start = panels.offsetOf(panel, block * panels.wordsPerBlock);
      if (taskRows == 1) {
        for (int64_t line = 0; line < blockLines; ++line)
          b.prefetch(panels.words, start + prefetchedWords + line * wordsPerLine);
      } else {
        // Each pass over a panel fetches its share of the next, so that memory is always busy.
        const Expr first = ((rowTile * parts + part) * panels.blocks + block) * lines;
        b.loop(lines, [&](const Expr& line) {
          b.prefetch(panels.words, panels.offsetOf(panel + 1, 0) + (first + line) * wordsPerLine);
        });
      }

      const Expr place = row * panels.blocks + block, total = b.load(rows.totals, place);
      const Expr dots = b.tile(tile, startsAtZero ? total : integerConstant(Int32, 0));
      const Expr word = b.load(panels.words, start + k / weights.perWord() * panels.width + column);
      const Expr shift = cast(position % weights.perWord() * bits, UInt32);
      b.dot(dots, b.load(rows.bytes, place * weights.block + k),
            apply(Op::ShiftRight, {word, shift}) & ((1 << bits) - 1), k, boolean(true));
      b.waitForDots();
      Expr centred = cast(dots, Float32);
      if (!startsAtZero) centred = multiplyAdd(panels.zeroAt(panel, block, column), total, centred);
      const Expr scale = b.load(rows.steps, place) * panels.scaleAt(panel, block, column);
      b.assign(sums, multiplyAdd(centred, scale, sums));
    });
    panels.store(sums, rowAt(row), panel, column);
  };
  b.loop(ownPanels.count, [&](const Expr& panel) {
    b.loop(rowTiles, [&](const Expr& rowTile) {
      b.loop(parts, [&](const Expr& part) { multiply(ownPanels.first + panel, rowTile, part); });
    });
  });
  return b.finish(problem.sizes);
}

}  // namespace

Candidates roundedGemm(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  const auto& anchor = std::get<Contract>(stage.anchor);
  const int bits = asQuantised(anchor.right, anchor.k[0])->bits;
  if (!stage.numerics.roundsToBytes || stage.numerics.exact || !multipliesCodes(target, bits))
    return {};
  const int64_t rows = sizeOf(anchor.m, sizes);
  const int64_t tileRows = std::min<int64_t>(rows, mostRowsInTile);
  const int64_t rowTiles = divideUp(std::min(rows, mostTaskRows), tileRows);
  // Each task rounds its rows for itself, so the columns are cut only for the sake of threads.
  const int64_t rowTasks = divideUp(rows, rowTiles * tileRows);
  const int64_t cuts = target.processors == 1 ? 1 : divideUp(target.processors * 2, rowTasks);
  const int64_t panels = divideUp(sizeOf(anchor.n, sizes), codePanelColumns(target));
  const Schedule schedule{tileRows, rows == 1 ? codePanelVectors : 2, rowTiles,
                          divideUp(panels, cuts)};
  return {[=] { return roundedContract(problem, schedule, bits); }};
}

}  // namespace smalti::internal::codegen::cpu
