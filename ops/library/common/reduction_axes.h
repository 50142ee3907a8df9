#pragma once

#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {

/// A shape divided into the dimensions that a reduction keeps and those that it runs over.
class ReductionAxes {
 public:
  /// With `keepDimensions`, results have a dimension of 1 for each reduced one.
  ReductionAxes(const Array& input, const Integers& axes, bool keepDimensions = false)
      : builder_(*input.builder), keepDimensions_(keepDimensions), isReduced_(input.rank()) {
    for (int axis : checkedAxes(axes, input.rank())) isReduced_[axis] = true;
    for (int k = 0; k < input.rank(); ++k) {
      (isReduced_[k] ? inner_ : outer_).push_back(input.shape[k]);
      if (isReduced_[k] && keepDimensions) outer_.emplace_back(1);
    }
  }

  /// Combines `term`, a function of the input's indices.
  Array reduce(ElementType type, Combiner combiner, const GraphBuilder::MapBody& term) const {
    if (inner_.empty()) return builder_.map(type, outer_, term);
    const auto termAt = [&](const Exprs& outer, const Exprs& inner) {
      Exprs indices;
      size_t nextOuter = 0, nextInner = 0;
      for (bool reduced : isReduced_) {
        indices.push_back(reduced ? inner[nextInner++] : outer[nextOuter]);
        if (!reduced || keepDimensions_) ++nextOuter;
      }
      return term(indices);
    };
    return builder_.reduce(type, outer_, combiner, inner_, termAt);
  }

  /// The indices of the result to which the input's `indices` contribute.
  Exprs resultOf(const Exprs& indices) const {
    Exprs result;
    for (size_t k = 0; k < indices.size(); ++k) {
      if (!isReduced_[k] || keepDimensions_) result.push_back(isReduced_[k] ? 0 : indices[k]);
    }
    return result;
  }

  /// The number of terms in each result.
  Expr count(ElementType type) const { return cast(product(inner_), type); }

 private:
  GraphBuilder& builder_;
  bool keepDimensions_;
  std::vector<bool> isReduced_;
  Shape outer_, inner_;
};

}  // namespace smalti::internal::inline ops
