#include "codegen/templates/gpu/matmul/word_matrix.h"

#include <cmath>

#include "codegen/templates/common/access.h"

namespace smalti::internal::codegen {
namespace {

using enum ElementType;

/// Of floats, as a tile of the GEMM has them.
constexpr int64_t rowWords = 32;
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

}  // namespace

int WordMatrix::perWordOf(const Stage& stage, const Expr& weights, const Expr& depth) {
  const auto quantised = asQuantised(weights, depth);
  return quantised ? quantised->perWord() : 4 / bytesOf(stage.operandType);
}

WordMatrix::WordMatrix(Builder& b, const Problem& problem, const Gemm& gemm, const Expr& weights)
    : type_(problem.stage.operandType),
      perWord_(perWordOf(problem.stage, weights, gemm.k[0])),
      chunks_(divideUp(lengthOf(gemm.k[0]), chunkLength())),
      packing_(packingOf(problem, gemm)) {
  if (asQuantised(weights, gemm.k[0])) {
    codes_.emplace(problem, weights, CodeMatrix::Reader::Gemv);
    places_ = codes_->places();
    words_ = codes_->pack(b);
    exponents_ = loadExponents(b, 32 / perWord_);
    return;
  }
  packing_.tileK = rowWords * perWord_;
  packing_.byDepth = false;
  places_ = packing_.placesOf(gemm);
  words_ = packing_.pack(b, gemm, weights, type_).buffer;
  b.readAsWords(words_);
}

Expr WordMatrix::columnAt(const Expr& place) const {
  return codes_ ? CodeMatrix::featureAt(place) : packing_.columnAt(place);
}

std::array<Expr, WordMatrix::parts> WordMatrix::load(const Builder& b, const Expr& place,
                                                     const Expr& word) const {
  const Expr inside = (word / chunkWords < chunks_) & (place < places_);
  const auto at = [&](const Expr& offset) { return b.load(words_, offset, inside); };
  if (codes_) return codes_->wordsAt(place, word, at);
  return {at((word / rowWords * places_ + place) * rowWords + word % rowWords), 0, 1};
}

Expr WordMatrix::addProducts(Expr sum, const Expr& place, const Expr& word,
                             std::span<const Expr> loaded, const Exprs& left) const {
  if (!codes_) {
    for (int element = 0; element < perWord_; ++element)
      sum = multiplyAdd(left[element], floatIn(loaded[0], element, type_), sum);
    return sum;
  }
  const PackedWeight first = codes_->firstIn(place, word, loaded);
  const auto codeAt = [&](int element) {
    const int slot = element / 2 + element % 2 * perWord_ / 2;
    return centredCode(first.word, slot, first.bits, exponents_, first.zero, first.wholeZero);
  };
  if (type_ != Float16) {  // An activation times a bare code could overflow
    for (int element = 0; element < perWord_; ++element)
      sum = multiplyAdd(left[element], codeAt(element) * first.scale, sum);
    return sum;
  }
  Expr unscaled = left[0] * codeAt(0);
  for (int element = 1; element < perWord_; ++element)
    unscaled = multiplyAdd(left[element], codeAt(element), unscaled);
  return multiplyAdd(unscaled, first.scale, sum);
}

}  // namespace smalti::internal::codegen
