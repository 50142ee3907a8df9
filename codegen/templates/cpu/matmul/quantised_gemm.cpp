// A matmul with 4- or 8-bit weights, which are unpacked as they are used. Over one block,
//
//   sum x * (code - zero) * scale  =  (sum x * code - zero * sum x) * scale
//
// A code is masked out of its word and converted where it lies, with no shift; x has been
// multiplied by what that power of two lacks of the largest, so a tiny x loses no bits. A weight
// thus costs a mask, a conversion and a multiply-add.
//
// The two sums on the right overflow sooner than the one on the left, and an infinite x makes their
// difference a NaN. A huge x would swamp the others even where its weight is zero. A tile that is
// not finite, or that has such an x, is therefore computed again as the left side says.

#include <algorithm>
#include <cmath>

#include "codegen/templates/cpu/matmul/code_panels.h"
#include "codegen/templates/cpu/matmul/gemm.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::cpu {
namespace {

using enum ElementType;

constexpr int64_t wordsPerLine = 16;
constexpr int64_t prefetchedWords = 512;
/// Inputs this much smaller than their row's largest lose most of their bits to it.
constexpr double widestSpread = 0x1p14;
/// Of a code that is converted where it lies.
constexpr int highestPlace = 24;
constexpr double magnification = 1 << highestPlace;

struct Schedule {
  int64_t rows;
  int64_t vectors;  ///< Of a tile; they divide a panel's
  int64_t panels;   ///< Of a task
};

/// The last code is shifted after all, since it holds the word's sign.
Expr codeInPlace(const Expr& word, int element, const Quantised& weights) {
  const int place = element * weights.bits;
  const Expr field = element + 1 == weights.perWord() ? apply(Op::ShiftRight, {word, place})
                                                      : word & (((1 << weights.bits) - 1) << place);
  return cast(bitcast(field, Int32), Float32);
}

/// 2^highestPlace over the power of two that codeInPlace leaves at a position of the depth.
Expr compensationAt(const Expr& position, const Quantised& weights) {
  const Expr element = position % weights.perWord();
  const Expr place = where(element < weights.perWord() - 1, element * weights.bits, 0);
  return bitcast(apply(Op::ShiftLeft, {cast(127 + highestPlace - place, Int32), 23}), Float32);
}

Program quantisedContract(const Problem& problem, const Schedule& schedule) {
  const Stage& stage = problem.stage;
  const auto& anchor = std::get<Contract>(stage.anchor);
  const int64_t lanes = lanesOf(problem.target, Float32);
  Builder b(stage, fmt::format("contract_{}bit_{}x{}", asQuantised(anchor.right, anchor.k[0])->bits,
                               schedule.rows, schedule.vectors * lanes));
  const CodePanels panels(b, problem);
  const Quantised& weights = panels.weights;
  const int64_t blocks = panels.blocks;
  const Cut across(b, problem, panels.count, schedule.panels);
  const Exprs task = b.tasks({across.blocks, ceilDivide(countOf(anchor.m), schedule.rows)});
  const auto rowAt = [&](const Expr& row) {
    return Point().within(anchor.batch, 0).at(anchor.m, task[1] * schedule.rows + row);
  };

  const int left = b.scratch(Float32, schedule.rows * blocks * weights.block);
  const int leftSums = b.scratch(Float32, schedule.rows * blocks);
  const Expr k = b.arange(weights.block), position = b.newAxis(weights.block);
  const int compensations = b.pack(Float32, {position}, compensationAt(position, weights));
  const Expr zero = realConstant(Float32, 0), swamped = b.tile({}, boolean(false));
  b.loop(schedule.rows, [&](const Expr& row) {
    const auto inputsAt = [&](const Expr& block) {
      return b.tile({k}, rowAt(row).at(anchor.k, block * weights.block + k).orZero(anchor.left));
    };
    const Expr peaks = b.tile({k}, zero), votes = b.tile({k}, zero);
    b.loop(blocks, [&](const Expr& block) {
      const Expr x = inputsAt(block), size = apply(Op::Abs, {x});
      b.store(left, (row * blocks + block) * weights.block + k, x * b.load(compensations, k));
      b.store(leftSums, row * blocks + block, b.reduce(Combiner::Sum, x, {k}) * magnification);
      b.assign(peaks, where(size > peaks, size, peaks));
    });
    // Whether at least half of the inputs other than zeros are that small.
    const Expr small = b.reduce(Combiner::Maximum, peaks, {k}) * (1 / widestSpread);
    b.loop(blocks, [&](const Expr& block) {
      const Expr size = apply(Op::Abs, {inputsAt(block)});
      b.assign(votes, votes + where(size < small, where(size > zero, 1.0, zero), -1.0));
    });
    b.assign(swamped, swamped | (b.reduce(Combiner::Sum, votes, {k}) >= zero));
  });

  const Exprs tile = b.arange(std::vector{schedule.rows, schedule.vectors * lanes});
  const Expr &i = tile[0], &j = tile[1];
  const auto multiply = [&](const Expr& panel, const Expr& column) {
    const Expr sums = b.tile(tile, realConstant(Float32, 0));
    b.loop(blocks, [&](const Expr& block) {
      const Expr partial =
          b.tile(tile, -panels.zeroAt(panel, block, column) * b.load(leftSums, i * blocks + block));
      b.loop(panels.wordsPerBlock, [&](const Expr& word) {
        const Expr start = panels.offsetOf(panel, block * panels.wordsPerBlock + word);
        for (int64_t line = 0; line < panels.width && schedule.rows == 1; line += wordsPerLine)
          b.prefetch(panels.words, start + prefetchedWords + line);
        const Expr words = b.keep(b.load(panels.words, start + column));
        const Expr first = (i * blocks + block) * weights.block + word * weights.perWord();
        for (int element = 0; element < weights.perWord(); ++element) {
          b.assign(partial, multiplyAdd(b.load(left, first + element),
                                        codeInPlace(words, element, weights), partial));
        }
      });
      b.assign(sums, multiplyAdd(partial, panels.scaleAt(panel, block, column), sums));
    });
    b.assign(sums, where(swamped, NAN, sums * (1 / magnification)));
    panels.store(sums, rowAt(i), panel, column);
  };
  const Expr firstPanel = across[task[0]].first;
  b.loop(across[task[0]].count, [&](const Expr& panel) {
    b.loop(codePanelVectors / schedule.vectors, [&](const Expr& part) {
      multiply(firstPanel + panel, part * schedule.vectors * lanes + j);
    });
  });
  return b.finish(problem.sizes);
}

}  // namespace

Candidates quantisedGemm(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  const auto& anchor = std::get<Contract>(stage.anchor);
  if (countOf(anchor.batch).integer() != 1 || countOf(anchor.n).integer().value_or(0) <= 0 ||
      !isPackable(stage, anchor.right) || !staysPacked(anchor.right, anchor.k)) {
    return {};
  }
  if (Candidates rounded = roundedGemm(problem); !rounded.empty()) return rounded;
  const int64_t width = codePanelColumns(target);
  const int64_t panels = divideUp(sizeOf(anchor.n, sizes), width);
  // Two vectors of sums for each row, and registers left to unpack in.
  const int64_t rows = std::min<int64_t>(sizeOf(anchor.m, sizes), target.vectorRegisters / 4);
  const int64_t rowTiles = divideUp(sizeOf(anchor.m, sizes), rows);
  // Each task prepares its rows, and the next finds the same weights in the cache.
  const int64_t cached = target.level2Bytes / 2 / (sizeOf(anchor.k, sizes) * width);
  const int64_t tasks = target.processors == 1 ? 1 : divideUp(target.processors * 2, rowTiles);
  const int64_t each = std::max<int64_t>(std::min(divideUp(panels, tasks), cached), 1);
  const Schedule schedule{rows, rows == 1 ? codePanelVectors : 2, each};
  return {[=] { return quantisedContract(problem, schedule); }};
}

}  // namespace smalti::internal::codegen::cpu
