#include "codegen/templates/gpu/matmul/word_matrix.h"

#include <cmath>

#include "codegen/templates/common/access.h"
#include "codegen/tile/packed_codes.h"

namespace smalti::internal::codegen {
namespace {

using enum ElementType;

constexpr int64_t chunkSize = WordMatrix::groupColumns * WordMatrix::chunkWords;
constexpr int mantissaBits = 23;

Expr shiftedLeft(const Expr& word, int bits) {
  return bits == 0 ? word : apply(Op::ShiftLeft, {word, bits});
}

Expr shiftedRight(const Expr& word, int bits) {
  return bits == 0 ? word : apply(Op::ShiftRight, {word, bits});
}

/// The code less `zero`. As in packed_codes.h, but each code that fits in a mantissa has an
/// exponent of its own, and so hardly any needs a shift.
Expr centredCode(const Expr& word, int element, int bits, const Exprs& exponents, const Expr& zero,
                 bool zeroIsWhole) {
  const size_t slot = element % exponents.size();
  const int place = static_cast<int>(slot) * bits;
  const Expr field = shiftedRight(word, element * bits - place) & (((1 << bits) - 1) << place);
  const Expr raised = bitcast(field | exponents[slot], Float32);
  const double power = std::ldexp(1, mantissaBits - place);
  return zeroIsWhole ? raised - (zero + power) : raised - power - zero;
}

/// Those exponents, for each code that fits in a mantissa. They are loaded, since an instruction
/// has room for one literal: it can then both mask a code and raise it.
Exprs loadExponents(Builder& b, int bits) {
  const Expr slot = b.newAxis(mantissaBits / bits);
  const Expr exponent = shiftedLeft(cast(127 + mantissaBits - slot * bits, UInt32), mantissaBits);
  const int table = b.pack(UInt32, {slot}, exponent);
  Exprs exponents;
  for (int each = 0; each < mantissaBits / bits; ++each)
    exponents.push_back(b.keep(b.load(table, each)));
  return exponents;
}

/// The narrowest of UInt8, Float16 and Float32 that is known to hold every value.
ElementType narrowestFor(const Stage& stage, const Expr& value) {
  if (value.op() == Op::Select) {
    const ElementType first = narrowestFor(stage, value.operand(1));
    return first == narrowestFor(stage, value.operand(2)) ? first : Float32;
  }
  if (value.op() == Op::Cast) {
    const Expr& inner = value.operand(0);
    if (inner.type() == UInt8) return UInt8;
    return inner.type() == Int32 && narrowestFor(stage, inner) == UInt8 ? UInt8 : Float32;
  }
  return value.op() == Op::Load && stage.buffers[value.id()].type == Float16 ? Float16 : Float32;
}

Expr widened(const Expr& entry) {
  return entry.type() == UInt16 ? bitcast(entry, Float16) : cast(entry, Float32);
}

}  // namespace

int WordMatrix::perWordOf(const Stage& stage, const Expr& weights, const Expr& depth) {
  const auto quantised = asQuantised(weights, depth);
  return quantised ? quantised->perWord() : 4 / bytesOf(stage.operandType);
}

WordMatrix::WordMatrix(Builder& b, const Stage& stage, const Expr& weights, const Exprs& columns,
                       const Expr& depth)
    : type_(stage.operandType),
      quantised_(asQuantised(weights, depth)),
      perWord_(perWordOf(stage, weights, depth)),
      chunks_(divideUp(lengthOf(depth), chunkLength())) {
  const Expr group = b.newAxis(roundUp(*countOf(columns).integer(), mostColumns) / groupColumns);
  const Expr chunk = b.newAxis(chunks_), column = b.newAxis(groupColumns);
  const Expr word = b.newAxis(chunkWords);
  const Point top = Point().at(columns, group * groupColumns + column);
  Expr packed;
  for (int element = 0; element < perWord_; ++element) {
    const Point point = top.at({depth}, (chunk * chunkWords + word) * perWord_ + element);
    const Expr bits =
        quantised_ ? point.orZero(quantised_->code) : bitsOfFloat(point.orZero(weights), type_);
    packed = element == 0 ? bits : packed | shiftedLeft(bits, element * 32 / perWord_);
  }
  words_ = b.pack(UInt32, {group, chunk, column, word}, packed);
  if (!quantised_) return;

  exponents_ = loadExponents(b, quantised_->bits);
  blocks_ = divideUp(chunks_ * chunkLength(), quantised_->block);
  const auto tableOf = [&](const Expr& value) -> Table {
    if (value.op() == Op::Constant) return {value};
    const Expr block = b.newAxis(blocks_);
    const ElementType type = narrowestFor(stage, value);
    const Expr entry = top.at({depth}, block * quantised_->block).orZero(value);
    const Expr stored = type == Float16 ? bitcast(entry, UInt16) : cast(entry, type);
    return {{}, b.pack(stored.type(), {group, block, column}, stored)};
  };
  zeros_ = tableOf(quantised_->zero);
  scales_ = tableOf(quantised_->scale);
}

std::array<Expr, WordMatrix::parts> WordMatrix::load(const Builder& b, const Expr& column,
                                                     const Expr& chunk, const Expr& word) const {
  const Expr group = column / groupColumns, member = column % groupColumns;
  const Expr inside = chunk < chunks_;
  const Expr words =
      b.load(words_, (group * chunks_ + chunk) * chunkSize + member * chunkWords + word, inside);
  if (!quantised_) return {words, 0, 1};
  const Expr block = (chunk * chunkWords + word) * perWord_ / quantised_->block;
  const auto entryOf = [&](const Table& table) {
    if (table.buffer < 0) return table.constant;
    return b.load(table.buffer, (group * blocks_ + block) * groupColumns + member, inside);
  };
  return {words, entryOf(zeros_), entryOf(scales_)};
}

Expr WordMatrix::addProducts(Expr sum, std::span<const Expr> loaded, const Exprs& left) const {
  if (!quantised_) {
    for (int element = 0; element < perWord_; ++element)
      sum = multiplyAdd(left[element], floatIn(loaded[0], element, type_), sum);
    return sum;
  }
  const Expr zero = widened(loaded[1]);
  const double known = zero.real().value_or(NAN);
  const bool whole =
      loaded[1].type() == UInt8 || (known == std::round(known) && known >= 0 && known < 256);
  const auto codeAt = [&](int element) {
    return centredCode(loaded[0], element, quantised_->bits, exponents_, zero, whole);
  };
  const Expr scale = widened(loaded[2]);
  if (type_ != Float16) {  // An activation times a bare code could overflow
    for (int element = 0; element < perWord_; ++element)
      sum = multiplyAdd(left[element], codeAt(element) * scale, sum);
    return sum;
  }
  Expr unscaled = left[0] * codeAt(0);
  for (int element = 1; element < perWord_; ++element)
    unscaled = multiplyAdd(left[element], codeAt(element), unscaled);
  return multiplyAdd(unscaled, scale, sum);
}

}  // namespace smalti::internal::codegen
