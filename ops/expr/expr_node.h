#pragma once

// The storage behind Expr, for the files that implement it.

#include "ops/expr/expr.h"

namespace smalti::internal::inline ops {

/// What makes one node differ from another.
struct ExprFields {
  Op op;
  ElementType type;
  Exprs operands;
  int64_t payload = 0;  ///< A constant's bits, an id, or the type of a Narrow
  std::string name;
  Bounds bounds;  ///< Given for a Symbol, and derived for the rest

  bool operator==(const ExprFields&) const = default;
};

struct ExprNode : ExprFields {
  ExprNode(ExprFields fields, uint64_t hash);
  ExprNode(const ExprNode&) = delete;
  ExprNode& operator=(const ExprNode&) = delete;
  ~ExprNode();

  uint64_t hash;
  // What a walk would find in it, itself included, so that a search can pass it by.
  uint64_t ops;     ///< The bitOf() each operation
  uint64_t leaves;  ///< A bit, picked by its hash, for each Symbol, Axis, Variable and Load
  /// For the table of live nodes. weak_from_this() holds a count for a moment, and so could end the
  /// node under the table's lock.
  std::weak_ptr<const ExprNode> self;
};

constexpr uint64_t bitOf(Op op) { return uint64_t{1} << static_cast<int>(op); }
static_assert(static_cast<int>(Op::Erf) < 64);

/// The one node with these fields. Nothing is simplified or checked.
Expr intern(ExprFields fields);

/// `compute()`, which depends only on the other arguments. Recent results are kept, since templates
/// and passes ask for the same few sums and proofs over and over.
Expr remembered(Op op, const Expr& left, const Expr& right, const std::function<Expr()>& compute);

Bounds sumBounds(Bounds left, Bounds right);
Bounds productBounds(Bounds left, Bounds right);

/// The bounds of an Index node, given those of its operands.
Bounds deriveBounds(const ExprFields& node, const std::function<Bounds(const Expr&)>& boundsOf);

}  // namespace smalti::internal::inline ops
