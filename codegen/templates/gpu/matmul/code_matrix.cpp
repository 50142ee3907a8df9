#include "codegen/templates/gpu/matmul/code_matrix.h"

#include <algorithm>
#include <cmath>

namespace smalti::internal::codegen {
namespace {

using enum ElementType;

/// The widest swizzle takes rows of 128 bytes, in eights.
constexpr int64_t rowWords = 32, rowsTogether = 8;

/// Of a value that is known to be an integer.
std::optional<Bounds> wholeBoundsOf(const Expr& value) {
  if (value.op() == Op::Constant) {
    const double number = cast(value, Float64).real().value_or(NAN);
    if (!(std::abs(number) < 0x1p20) || number != std::round(number)) return std::nullopt;
    return Bounds{static_cast<int64_t>(number), static_cast<int64_t>(number)};
  }
  if (value.type() == UInt8) return Bounds{0, 255};
  if (value.type() == Int8) return Bounds{-128, 127};
  if (value.op() == Op::Cast) return wholeBoundsOf(value.operand(0));
  if (value.op() != Op::Add && value.op() != Op::Select) return std::nullopt;
  const auto one = wholeBoundsOf(value.operands().rbegin()[0]),
             other = wholeBoundsOf(value.operands().rbegin()[1]);
  if (!one || !other) return std::nullopt;
  if (value.op() == Op::Add) return Bounds{one->low + other->low, one->high + other->high};
  return Bounds{std::min(one->low, other->low), std::max(one->high, other->high)};
}

bool hasWholeZeros(const Quantised& weights) {
  const auto bounds = wholeBoundsOf(weights.zero);
  return bounds && bounds->high <= 256 && (1 << weights.bits) - 1 - bounds->low <= 256;
}

/// Whether `type` is known to hold every value.
bool isHeldBy(ElementType type, const Stage& stage, const Expr& value) {
  if (value.op() == Op::Select)
    return isHeldBy(type, stage, value.operand(1)) && isHeldBy(type, stage, value.operand(2));
  return value.op() == Op::Load && stage.buffers[value.id()].type == type;
}

Expr shiftOf(const Expr& element, int bits) {
  return cast(element / 2 * bits + element % 2 * 16, UInt32);
}

AccumulatorLayout layoutFor(const Problem& problem, const Quantised& weights,
                            CodeMatrix::Reader reader) {
  const ElementType type = problem.stage.operandType;
  const auto layout = accumulatorLayoutOf(problem.target, type);
  const bool suits = layout && bytesOf(type) == 2 &&
                     (reader == CodeMatrix::Reader::Mma ||
                      weights.block % (int64_t{layout->threads} * weights.perWord()) == 0);
  return suits ? *layout : AccumulatorLayout{1, 2};
}

/// Within each chunk, runs that were `rows` by `columns` become `columns` by `rows`.
Expr transposed(const Expr& index, int64_t run, int64_t rows, int64_t columns) {
  const Expr own = index / run % (rows * columns);
  return index / CodeMatrix::chunkK * CodeMatrix::chunkK +
         (own % columns * rows + own / columns) * run + index % run;
}

}  // namespace

CodeMatrix::CodeMatrix(const Problem& problem, const Expr& weights, Reader reader)
    : stage_(problem.stage),
      contract_(std::get<Contract>(stage_.anchor)),
      weights_(asQuantised(weights, contract_.k[0]).value()),
      layout_(layoutFor(problem, weights_, reader)),
      blocks_(divideUp(stepK, weights_.block)),
      scales_(tableOf(weights_.scale, isHeldBy(stage_.operandType, stage_, weights_.scale),
                      groupFeatures * stepK / weights_.perWord())),
      zeros_(tableOf(weights_.zero,
                     hasWholeZeros(weights_) || isHeldBy(stage_.operandType, stage_, weights_.zero),
                     scales_.first + scales_.words)) {}

CodeMatrix::Table CodeMatrix::tableOf(const Expr& entry, bool isNarrow, int64_t first) const {
  const ElementType type = isNarrow ? stage_.operandType : Float32;
  return {entry, type, first,
          entry.op() == Op::Constant ? 0 : groupFeatures * blocks_ * bytesOf(type) / 4};
}

Expr CodeMatrix::featureAt(const Expr& place) {
  return place / 16 * 16 + place % 8 * 2 + place / 8 % 2;
}

int64_t CodeMatrix::stageBytes(int64_t features) const {
  return roundUp(features / groupFeatures * groupWords(), rowWords * rowsTogether) * 4;
}

Expr CodeMatrix::packedWord(const Expr& step, const Expr& group, const Expr& word) const {
  const auto at = [&](const Expr& feature, const Expr& k) {
    return Point()
        .within(contract_.batch, 0)
        .at(contract_.n, group * groupFeatures + feature)
        .at(contract_.k, step * stepK + k);
  };
  const auto [threads, run] = layout_;
  const Exprs place =
      unflatten(word % scales_.first, {stepK / chunkK, groupFeatures, threads, wordsOfThread()});
  Expr packed = integerConstant(UInt32, 0);
  for (int element = 0; element < weights_.perWord(); ++element) {
    const Expr ordinal = place[3] * weights_.perWord() + element;
    const Expr k = place[0] * chunkK + (ordinal / run * threads + place[2]) * run + ordinal % run;
    const Expr code = at(featureAt(place[1]), k).orZero(weights_.code);
    packed = packed | apply(Op::ShiftLeft, {code, shiftOf(element, weights_.bits)});
  }
  for (const Table& table : {scales_, zeros_}) {
    if (table.words == 0) continue;
    const int perWord = 4 / bytesOf(table.type);
    Expr entries = integerConstant(UInt32, 0);
    for (int element = 0; element < perWord; ++element) {
      const Expr entry = (word - table.first) % table.words * perWord + element;
      const Point point = at(entry / blocks_, entry % blocks_ * (stepK / blocks_));
      entries = entries | apply(Op::ShiftLeft,
                                {bitsOfFloat(point.orZero(table.entry), table.type), element * 16});
    }
    packed = where(word < table.first, packed, entries);
  }
  return packed;
}

Expr CodeMatrix::places() const {
  return ceilDivide(countOf(contract_.n), groupFeatures) * groupFeatures;
}

int CodeMatrix::pack(Builder& b) const {
  const Exprs axes =
      b.newAxes({ceilDivide(countOf(contract_.k), stepK), places() / groupFeatures, groupWords()});
  return b.pack(UInt32, axes, packedWord(axes[0], axes[1], axes[2]));
}

Expr CodeMatrix::pipeline(Builder& b, const Expr& firstPlace, const Expr& f, const Expr& step,
                          const Expr& position, int stages) const {
  const Expr groups = places() / groupFeatures;
  const int64_t groupRows = groupWords() / rowWords;
  const View view{pack(b),
                  0,
                  {ceilDivide(countOf(contract_.k), stepK), groups * groupRows, rowWords},
                  {groups * groupWords(), rowWords, 1}};
  return b.pipeline(UInt32, b.newAxis(stageBytes(lengthOf(f)) / 4 / rowWords), b.newAxis(rowWords),
                    step, stages,
                    Box{view, {position, firstPlace / groupFeatures * groupRows, 0}, 1});
}

Expr CodeMatrix::entryAt(const Expr& place, const Expr& k) const {
  return featureAt(place % groupFeatures) * blocks_ + k / (stepK / blocks_);
}

Expr CodeMatrix::wordOf(const Table& table, const Expr& entry) {
  return table.first + entry / (4 / bytesOf(table.type));
}

Expr CodeMatrix::valueIn(const Table& table, const Expr& word, const Expr& entry) {
  if (table.words == 0) return table.entry;
  return cast(floatIn(word, entry % (4 / bytesOf(table.type)), table.type),
              table.type == BFloat16 ? BFloat16 : Float32);
}

Expr CodeMatrix::weightIn(const Expr& tile, const Expr& f, int64_t chunk, const Expr& k) const {
  const auto wordAt = [&](const Expr& word) {
    return withOperands(
        tile, {f / groupFeatures * (groupWords() / rowWords) + word / rowWords, word % rowWords});
  };
  const Expr place = f % groupFeatures;
  const Expr entry = entryAt(f, chunk * chunkK + k);
  const auto entryOf = [&](const Table& table) {
    return valueIn(table, wordAt(wordOf(table, entry)), entry);
  };
  const auto [threads, run] = layout_;
  const Expr ordinal = k / (threads * run) * run + k % run;
  const Expr owner = (chunk * groupFeatures + place) * threads + k / run % threads;
  return PackedWeight{wordAt(owner * wordsOfThread() + ordinal / weights_.perWord()),
                      shiftOf(ordinal % weights_.perWord(), weights_.bits),
                      weights_.bits,
                      entryOf(zeros_),
                      entryOf(scales_),
                      hasWholeZeros(weights_)}
      .value();
}

Expr CodeMatrix::kAt(const Expr& position) const {
  const auto [threads, run] = layout_;
  return transposed(position, run, threads, chunkK / threads / run);
}

Expr CodeMatrix::positionOf(const Expr& k) const {
  const auto [threads, run] = layout_;
  return transposed(k, run, chunkK / threads / run, threads);
}

std::array<Expr, 3> CodeMatrix::wordsAt(const Expr& place, const Expr& word,
                                        const std::function<Expr(const Expr&)>& at) const {
  const int64_t inChunk = chunkK / weights_.perWord(), inStep = stepK / weights_.perWord();
  const Expr group =
      (word / inStep * (places() / groupFeatures) + place / groupFeatures) * groupWords();
  const Expr entry = entryAt(place, kAt(word % inStep * weights_.perWord()));
  const auto entryOf = [&](const Table& table) {
    return table.words == 0 ? table.entry : at(group + wordOf(table, entry));
  };
  const Expr row = word % inStep / inChunk * groupFeatures + place % groupFeatures;
  return {at(group + row * inChunk + word % inChunk), entryOf(zeros_), entryOf(scales_)};
}

PackedWeight CodeMatrix::firstIn(const Expr& place, const Expr& word,
                                 std::span<const Expr> words) const {
  const Expr entry = entryAt(place, kAt(word * weights_.perWord() % stepK));
  return {words[0],
          shiftOf(0, weights_.bits),
          weights_.bits,
          cast(valueIn(zeros_, words[1], entry), Float32),
          cast(valueIn(scales_, words[2], entry), Float32),
          hasWholeZeros(weights_)};
}

}  // namespace smalti::internal::codegen
