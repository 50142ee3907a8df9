#pragma once

// What can be known about an Index expression.
//
// An Index is a sum of terms; a term is a product of atoms and a constant; an atom is any other
// node. Division and modulo use the bounds of axes and symbols, and digits are put together again:
//
//   with b < batch, s < length, d < 64 and flat = (b * length + s) * 64 + d,
//     flat / 64 % length == s
//   with any x,
//     x / 64 * 64 + x % 64 == x
//
// So a chain of reshapes and transposes that ends where it began costs nothing. Simplification is
// sound but incomplete: `==` proves that two indices are equal, never that they differ.

#include <map>
#include <optional>
#include <span>
#include <string>

#include "ops/expr/expr.h"

namespace smalti::internal::inline ops {

using SymbolValues = std::map<std::string, int64_t>;

/// The value of an Index or Bool over symbols alone. Overflow is an InvalidInput error.
int64_t evaluate(const Expr& expr, const SymbolValues& values);
std::vector<int64_t> evaluate(const Shape& shape, const SymbolValues& values);

/// The bounds of `index` while no symbol exceeds its entry in `limits`.
Bounds boundsWithin(const Expr& index, const SymbolValues& limits);

/// The terms of a sum: one for any other Index, and none for zero.
Exprs termsOf(const Expr& index);

/// The constant term.
int64_t constantTerm(const Expr& index);

/// The largest constant known to divide `index`; 0 for zero.
int64_t knownMultiple(const Expr& index);

/// `stride`, if index == stride * position + rest and neither stride nor rest contains `position`.
std::optional<Expr> strideOf(const Expr& index, const Expr& position);

Expr product(std::span<const Expr> factors);
Exprs extentsOf(std::span<const Expr> axes);
/// One axis per dimension, numbered from `firstId`.
Exprs axesOf(const Shape& shape, int firstId = 0);

/// The row-major offset of `indices` in `shape`.
Expr flatten(std::span<const Expr> indices, const Shape& shape);
/// The inverse. The first index is not reduced: past the end of `shape` it is out of range.
Exprs unflatten(const Expr& offset, const Shape& shape);

}  // namespace smalti::internal::inline ops
