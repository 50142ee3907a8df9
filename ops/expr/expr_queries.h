#pragma once

// Small questions about expressions and lists of axes.

#include <initializer_list>

#include "ops/expr/expr_walk.h"
#include "ops/expr/index_algebra.h"

namespace smalti::internal::inline ops {

Exprs joined(std::initializer_list<Exprs> lists);

/// The axes whose extent is not one.
Exprs varying(const Exprs& axes);

/// Axes as they appear in indices, where one of extent one is the constant zero.
Exprs asIndices(const Exprs& axes);

/// The number of points along `axes`.
Expr countOf(const Exprs& axes);

/// The row-major position along several axes.
Expr flat(const Exprs& axes);

Exprs indicesOf(const Expr& load);
Expr zeroOf(ElementType type);
bool anyNode(const Expr& root, const std::function<bool(const Expr&)>& test);
bool has(const Expr& root, Op op);

/// The magnitude of an Index for typical sizes. It may decide what is profitable, never what is
/// legal.
double typicalSize(const Expr& index);
/// The same, of the number of points along `axes`.
double typicalCount(const Exprs& axes);

/// An unmasked Load whose indices do not depend on data.
bool isPlainLoad(const Expr& expr);

/// Replaces each Load, innermost first, by what `rule` makes of it. Unlike rewrite(), this never
/// shows `rule` one of its own results, so it may renumber.
Expr replaceLoads(const Expr& root, const std::function<Expr(const Expr&)>& rule);

/// The distinct nodes of `roots` with operation `op`, operands first.
Exprs nodesOf(const Exprs& roots, Op op);

/// Those of `axes` that occur in `roots`.
Exprs axesIn(const Exprs& roots, Exprs axes);

/// Whether `indices` name an element. A Load's mask includes this.
Expr isInside(std::span<const Expr> indices, const Shape& shape);

}  // namespace smalti::internal::inline ops
