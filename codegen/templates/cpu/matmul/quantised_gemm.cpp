// A matmul with 4- or 8-bit weights, which are unpacked as they are used. A word holds codes that
// are neighbours along the depth, and a vector the words of neighbouring columns. Over one block,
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

#include "codegen/templates/common/quantised.h"
#include "codegen/templates/cpu/common/parts.h"
#include "codegen/templates/cpu/matmul/gemm.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::cpu {
namespace {

using enum ElementType;

constexpr int64_t panelVectors = 4;
constexpr int64_t longestBlock = 64;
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

struct PackedWeights {
  int words;  ///< [panel][word of the depth][column]
  /// [panel][block][column], unless they are the same throughout.
  int zeros = -1;
  int scales = -1;
};

PackedWeights pack(Builder& b, const Stage& stage, const Quantised& weights, int64_t width) {
  const auto& anchor = std::get<Contract>(stage.anchor);
  const Expr blocks = ceilDivide(countOf(anchor.k), weights.block);
  const Expr panel = b.newAxis(ceilDivide(countOf(anchor.n), width));
  const Expr word = b.newAxis(blocks * (weights.block / weights.perWord()));
  const Expr block = b.newAxis(blocks), column = b.newAxis(width);
  const Point top = Point().at(anchor.n, panel * width + column);
  Expr codes = integerConstant(UInt32, 0);
  for (int element = 0; element < weights.perWord(); ++element) {
    const Expr code = top.at(anchor.k, word * weights.perWord() + element).orZero(weights.code);
    codes = codes | apply(Op::ShiftLeft, {code, element * weights.bits});
  }
  const auto tableOf = [&](const Expr& value) {
    if (value.op() == Op::Constant) return -1;
    return b.pack(Float32, {panel, block, column},
                  top.at(anchor.k, block * weights.block).orZero(value));
  };
  return {b.pack(UInt32, {panel, word, column}, codes), tableOf(weights.zero),
          tableOf(weights.scale)};
}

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
  Quantised weights = *asQuantised(anchor.right, anchor.k[0]);
  weights.block = std::min(weights.block, longestBlock);
  const int64_t lanes = problem.target.vectorBytes / bytesOf(Float32), width = lanes * panelVectors;
  const int64_t blocks = divideUp(*countOf(anchor.k).integer(), weights.block);
  const int64_t wordsPerBlock = weights.block / weights.perWord();
  const int64_t panels = divideUp(*countOf(anchor.n).integer(), width);

  Builder b(stage, fmt::format("contract_{}bit_{}x{}_p{}", weights.bits, schedule.rows,
                               schedule.vectors * lanes, schedule.panels));
  const PackedWeights packed = pack(b, stage, weights, width);
  const Exprs task =
      b.tasks({divideUp(panels, schedule.panels), ceilDivide(countOf(anchor.m), schedule.rows)});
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
    const auto entryOf = [&](int table, const Expr& same, const Expr& block) {
      return table < 0 ? same : b.load(table, (panel * blocks + block) * width + column);
    };
    b.loop(blocks, [&](const Expr& block) {
      const Expr partial = b.tile(
          tile, -entryOf(packed.zeros, weights.zero, block) * b.load(leftSums, i * blocks + block));
      b.loop(wordsPerBlock, [&](const Expr& word) {
        const Expr start = ((panel * blocks + block) * wordsPerBlock + word) * width;
        for (int64_t line = 0; line < width && schedule.rows == 1; line += wordsPerLine)
          b.prefetch(packed.words, start + prefetchedWords + line);
        const Expr words = b.keep(b.load(packed.words, start + column));
        const Expr first = (i * blocks + block) * weights.block + word * weights.perWord();
        for (int element = 0; element < weights.perWord(); ++element) {
          b.assign(partial, multiplyAdd(b.load(left, first + element),
                                        codeInPlace(words, element, weights), partial));
        }
      });
      b.assign(sums, multiplyAdd(partial, entryOf(packed.scales, weights.scale, block), sums));
    });
    b.assign(sums, where(swamped, NAN, sums * (1 / magnification)));
    unlessFinite(b, sums, [&] {
      b.assign(sums, 0);
      b.loop(countOf(anchor.k), [&](const Expr& at) {
        const Expr block = at / weights.block;
        const Expr word = panel * blocks * wordsPerBlock + at / weights.perWord();
        const Expr place = cast(at % weights.perWord() * weights.bits, UInt32);
        const Expr code =
            apply(Op::ShiftRight, {b.load(packed.words, word * width + column), place}) &
            ((1 << weights.bits) - 1);
        const Expr weight = (cast(code, Float32) - entryOf(packed.zeros, weights.zero, block)) *
                            entryOf(packed.scales, weights.scale, block);
        b.assign(sums,
                 multiplyAdd(rowAt(i).within(anchor.k, at).orZero(anchor.left), weight, sums));
      });
    });
    const Point point = rowAt(i).at(anchor.n, panel * width + column);
    storeOutputs(b, stage, point, b.keep(sums + point(anchor.bias)));
  };
  const Expr firstPanel = task[0] * schedule.panels;
  b.loop(minimum(panels - firstPanel, schedule.panels), [&](const Expr& panel) {
    b.loop(panelVectors / schedule.vectors, [&](const Expr& part) {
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
  const int64_t width = target.vectorBytes / bytesOf(Float32) * panelVectors;
  const int64_t panels = divideUp(sizeOf(anchor.n, sizes), width);
  // Two vectors of sums for each row, and registers left to unpack in.
  const int64_t rows = std::min<int64_t>(sizeOf(anchor.m, sizes), target.vectorRegisters / 4);
  const int64_t rowTiles = divideUp(sizeOf(anchor.m, sizes), rows);
  // Each task prepares its rows, and the next finds the same weights in the cache.
  const int64_t cached = target.level2Bytes / 2 / (sizeOf(anchor.k, sizes) * width);
  const int64_t tasks = target.processors == 1 ? 1 : divideUp(target.processors * 2, rowTiles);
  const int64_t each = std::max<int64_t>(std::min(divideUp(panels, tasks), cached), 1);
  const Schedule schedule{rows, rows == 1 ? panelVectors : 2, each};
  return {[=] { return quantisedContract(problem, schedule); }};
}

}  // namespace smalti::internal::codegen::cpu
