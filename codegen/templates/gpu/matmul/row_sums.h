#pragma once

// Once a norm is folded into the GEMM after it, its own kernel only sums the rows that the GEMM
// multiplies. The GEMM can take those sums on its way.

#include "codegen/templates/gpu/matmul/band.h"

namespace smalti::internal::codegen {

/// `gemm` with the work of `statistics`, if they only sum its rows and its epilogue reads them.
std::optional<Gemm> withRowSums(Gemm gemm, const Stage& statistics);

/// Takes a Gemm's `rowSums`, if it has any, from the tiles of its left operand.
class RowSums {
 public:
  /// `i` is the tile axis of the rows.
  RowSums(Builder& b, const Problem& problem, const Gemm& gemm, const Expr& i);

  /// Adds the terms of the tile that the band has taken last.
  void add(const GemmBand& band);
  /// A tile over the rows for each sum.
  Exprs totals();
  /// Stores the outputs of the rows, where `valid`.
  void store(const Exprs& totals, const Expr& row, const Expr& valid);

 private:
  Builder& b_;
  const Gemm& gemm_;
  Expr part_;  ///< A tile axis: the threads that share a row each add up one part of a step
  Exprs partial_;
};

}  // namespace smalti::internal::codegen
