#pragma once

// A GEMV's weights, as 32-bit words that stay as they are in registers until they are used: to
// convert one on arrival would make its thread wait for memory. A word holds one Float32, two
// 16-bit floats, or four or eight codes.
//
// They are packed as the GEMM on tensor cores packs them (band.h and code_matrix.h), so a model
// that runs both holds one copy. So a column has a place, and an element of K has a position.

#include <array>

#include "codegen/templates/gpu/matmul/band.h"
#include "codegen/templates/gpu/matmul/code_matrix.h"

namespace smalti::internal::codegen {

class WordMatrix {
 public:
  /// A warp fetches a chunk of each of a group's columns.
  static constexpr int64_t groupColumns = 8;
  static constexpr int64_t chunkWords = 16;
  /// A word, its zero point and its scale.
  static constexpr size_t parts = 3;

  WordMatrix(Builder& b, const Problem& problem, const Gemm& gemm, const Expr& weights);

  static int perWordOf(const Stage& stage, const Expr& weights, const Expr& depth);
  int perWord() const { return perWord_; }
  int64_t chunkLength() const { return chunkWords * perWord_; }
  int64_t chunks() const { return chunks_; }

  /// With padding.
  const Expr& places() const { return places_; }
  Expr columnAt(const Expr& place) const;
  Expr kAt(const Expr& position) const { return codes_ ? codes_->kAt(position) : position; }
  Expr positionOf(const Expr& k) const { return codes_ ? codes_->positionOf(k) : k; }

  /// For the `word`th along K. Each is a Load or a constant. Past the last, they stand for zeros.
  std::array<Expr, parts> load(const Builder& b, const Expr& place, const Expr& word) const;
  /// `sum` and the products of `left`, perWord() values, with the weights that were `loaded` there.
  Expr addProducts(Expr sum, const Expr& place, const Expr& word, std::span<const Expr> loaded,
                   const Exprs& left) const;

 private:
  ElementType type_;
  int perWord_;
  int64_t chunks_;
  Packing packing_;
  std::optional<CodeMatrix> codes_;
  Expr places_;
  int words_;
  Exprs exponents_;
};

}  // namespace smalti::internal::codegen
