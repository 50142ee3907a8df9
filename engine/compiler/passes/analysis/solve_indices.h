#pragma once

// Runs an index map backwards. A Map over a < 6, b < 4 reads a [2,12] value at
// [a / 3, a % 3 * 4 + b]. Which point of the Map reads the element [p, q]?
//
//   a / 3          = p       gives a its high digit, p * 3
//   a % 3 * 4 + b  = q       gives b = q % 4, and a its low digit, q / 4
//   a = p * 3 + q / 4
//
// That is only a guess, since it takes every term for a digit. Substituting it back, and finding
// [p, q] again, is the proof.

#include <optional>

#include "ops/expr/expr.h"

namespace smalti::internal::engine {

/// Values of the axes `unknowns`, each within its extent, at which `indices` into `shape` name the
/// element `position`. An axis that `indices` ignore is left undefined, unless its extent is one.
/// `position` is over other axes than `indices`, even where they look the same.
std::optional<Exprs> solveIndices(const Exprs& unknowns, const Exprs& indices, const Shape& shape,
                                  const Exprs& position);

/// The same, but only if every axis is determined. If `position` names each element of a set once,
/// and there are as many of them as points of `unknowns`, the result visits each point once.
std::optional<Exprs> invertIndices(const Exprs& unknowns, const Exprs& indices, const Shape& shape,
                                   const Exprs& position);

/// Whether two lists of indices provably name the same element of `shape`.
bool sameElement(const Exprs& left, const Exprs& right, const Shape& shape);

}  // namespace smalti::internal::engine
