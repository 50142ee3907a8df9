#pragma once

#include <optional>

#include "ops/expr/expr.h"

namespace smalti::internal::codegen {

/// Weights as (code - zero) * scale, which a template can keep as codes, several to a word.
struct Quantised {
  Expr code;  ///< A UInt32 below 2^bits
  int bits;   ///< 4 or 8
  /// Float32s that stay the same along each `block` of the depth.
  Expr zero;
  Expr scale;
  int64_t block = 0;

  int perWord() const { return 32 / bits; }
};

/// Recognises that form through casts, further scales and choices between several matrices. A code
/// has 4 bits if it is masked to them.
std::optional<Quantised> asQuantised(const Expr& weights, const Expr& depth);

/// Whether the weights are kept as codes in every matmul, however many its rows. Bytes with one
/// scale for each column are not: they belong to models that are quantised for speed, not for size.
bool staysPacked(const Expr& weights, const Exprs& depth);

}  // namespace smalti::internal::codegen
