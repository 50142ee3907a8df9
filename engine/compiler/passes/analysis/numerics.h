#pragma once

// What passes ask before they change how a value is rounded. docs/reference/numerics.md states the
// contract.

#include "ops/graph/graph.h"

namespace smalti::internal::engine {

/// An element of `value` as it would be loaded from memory: rounded, if its type has 16 bits.
Expr asStored(const Value& value, const Expr& element);

/// What a reader uses that computes an element of `value` for itself. That is the element as stored
/// if the value is exact or `shared` with other readers, and otherwise it may keep more bits.
Expr asRead(const Value& value, const Expr& element, bool shared);

/// `element`, made to give the same bits in each reader that it is copied into.
Expr withoutFusing(const Expr& element);

/// A convolution's weights along `axes`, if they are all finite. Only then may its padding be
/// skipped, since zero times an infinity is NaN.
std::optional<Tensor> finiteWeightsOf(const Graph& graph, const Conv& conv, const Exprs& axes);

double largestFiniteIn(const Tensor& tensor);

/// A bound on the magnitudes of an expression over constants and static axes; NaNs and infinities
/// in those constants aside.
double largestMagnitudeOf(const Graph& graph, const Expr& constant);

/// The largest finite number of a float type.
double largestOf(ElementType type);

}  // namespace smalti::internal::engine
