#pragma once

#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {

/// A shape divided into the dimensions that a reduction keeps and those that it runs over.
class ReductionAxes {
 public:
  /// With `keepDimensions`, results have a dimension of 1 for each reduced one.
  ReductionAxes(const Array& input, const Integers& axes, bool keepDimensions = false);

  /// Combines `term`, a function of the input's indices.
  Array reduce(ElementType type, Combiner combiner, const GraphBuilder::MapBody& term) const;
  /// The indices of the result to which the input's `indices` contribute.
  Exprs resultOf(const Exprs& indices) const;
  /// The number of terms in each result.
  Expr count(ElementType type) const { return cast(product(inner_), type); }

 private:
  GraphBuilder& builder_;
  bool keepDimensions_;
  std::vector<bool> isReduced_;
  Shape outer_, inner_;
};

/// The axes from `first` to the last.
Integers axesFrom(int first, int rank);

}  // namespace smalti::internal::inline ops
