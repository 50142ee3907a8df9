#pragma once

// Weights packed into 32-bit words, which stay as they are in registers until they are used: to
// convert one on arrival would make its thread wait for memory. A word holds neighbours along the
// depth: one Float32, two 16-bit floats, or four or eight codes. In memory they are
//
//   [group of 8 columns][chunk of the depth][column][16 words]
//
// so that 32 threads read 512 bytes in a row, and a group's weights are all together.

#include <array>

#include "codegen/templates/common/quantised.h"
#include "codegen/tile/builder.h"

namespace smalti::internal::codegen {

class WordMatrix {
 public:
  static constexpr int64_t groupColumns = 8;
  static constexpr int64_t chunkWords = 16;
  /// The columns are padded to a multiple of this.
  static constexpr int64_t mostColumns = 32;
  /// A word, its zero point and its scale.
  static constexpr size_t parts = 3;

  WordMatrix(Builder& b, const Stage& stage, const Expr& weights, const Exprs& columns,
             const Expr& depth);

  static int perWordOf(const Stage& stage, const Expr& weights, const Expr& depth);
  int perWord() const { return perWord_; }
  int64_t chunkLength() const { return chunkWords * perWord_; }
  int64_t chunks() const { return chunks_; }

  /// Each is a Load or a constant. Past the last chunk, they stand for zeros.
  std::array<Expr, parts> load(const Builder& b, const Expr& column, const Expr& chunk,
                               const Expr& word) const;
  /// `sum` and the matmuls of `left`, perWord() values, with the weights that `loaded` holds.
  Expr addProducts(Expr sum, std::span<const Expr> loaded, const Exprs& left) const;

 private:
  /// A zero point or a scale, in the narrowest form that holds it.
  struct Table {
    Expr constant;
    int buffer = -1;
  };

  ElementType type_;
  std::optional<Quantised> quantised_;
  int perWord_;
  int64_t chunks_;
  int64_t blocks_ = 0;
  int words_;
  Exprs exponents_;
  Table zeros_;
  Table scales_;
};

}  // namespace smalti::internal::codegen
