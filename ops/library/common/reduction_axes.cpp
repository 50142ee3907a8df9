#include "ops/library/common/reduction_axes.h"

namespace smalti::internal::inline ops {

ReductionAxes::ReductionAxes(const Array& input, const Integers& axes, bool keepDimensions)
    : builder_(*input.builder), keepDimensions_(keepDimensions), isReduced_(input.rank()) {
  for (int axis : checkedAxes(axes, input.rank())) isReduced_[axis] = true;
  for (int k = 0; k < input.rank(); ++k) {
    (isReduced_[k] ? inner_ : outer_).push_back(input.shape[k]);
    if (isReduced_[k] && keepDimensions) outer_.emplace_back(1);
  }
}

Array ReductionAxes::reduce(ElementType type, Combiner combiner,
                            const GraphBuilder::MapBody& term) const {
  if (inner_.empty()) return builder_.map(type, outer_, term);
  return builder_.reduce(type, outer_, combiner, inner_,
                         [&](const Exprs& outer, const Exprs& inner) {
                           Exprs indices;
                           size_t nextOuter = 0, nextInner = 0;
                           for (bool reduced : isReduced_) {
                             indices.push_back(reduced ? inner[nextInner++] : outer[nextOuter]);
                             if (!reduced || keepDimensions_) ++nextOuter;
                           }
                           return term(indices);
                         });
}

Exprs ReductionAxes::resultOf(const Exprs& indices) const {
  Exprs result;
  for (size_t k = 0; k < indices.size(); ++k) {
    if (!isReduced_[k] || keepDimensions_) result.push_back(isReduced_[k] ? 0 : indices[k]);
  }
  return result;
}

Integers axesFrom(int first, int rank) {
  Integers axes;
  for (int axis = first; axis < rank; ++axis) axes.push_back(axis);
  return axes;
}

}  // namespace smalti::internal::inline ops
