#pragma once

// Searching and rewriting expressions. Every function here takes time linear in the number of
// distinct nodes, and treats an Axis as a leaf: it does not enter the extent.

#include <functional>
#include <span>

#include "ops/expr/expr.h"

namespace smalti::internal::inline ops {

/// Calls `visitor` once on each distinct node, operands first.
void forEachNode(std::span<const Expr> roots, const std::function<void(const Expr&)>& visitor);
void forEachNode(const Expr& root, const std::function<void(const Expr&)>& visitor);

/// The distinct nodes with operation `op`, operands first.
Exprs collect(const Expr& root, Op op);

/// Whether `part` is `root` or occurs in it.
bool contains(const Expr& root, const Expr& part);
bool containsAny(const Expr& root, std::span<const Expr> parts);

/// Rebuilds `root` from the leaves up. `rule` sees each node with its operands already rewritten,
/// and returns it or a replacement, which is not rewritten again.
Expr rewrite(const Expr& root, const std::function<Expr(const Expr&)>& rule);

/// The same, for a rule that also needs to know which node of `root` it is looking at.
Expr rewrite(const Expr& root,
             const std::function<Expr(const Expr& original, const Expr& rebuilt)>& rule);

/// Replaces each `from[i]`, which may be any subexpression, by `to[i]`, all at once.
Expr substitute(const Expr& root, const Exprs& from, const Exprs& to);

/// `root` made safe to evaluate where `condition` is false: there it reads no memory, reports no
/// fault, and has no meaningful value.
Expr guard(const Expr& root, const Expr& condition);

/// `where` that reads only the side it takes.
Expr guardedWhere(const Expr& condition, const Expr& ifTrue, const Expr& ifFalse);

}  // namespace smalti::internal::inline ops
