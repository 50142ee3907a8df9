#pragma once

// Where the elements of a value lie in memory, and what order its readers would like.

#include <vector>

#include "ops/graph/graph.h"

namespace smalti::internal::engine {

/// The offset of an element, under the value's layout.
Expr offsetOf(const Value& value, const Exprs& indices);

/// `axes` sorted so that a loop nest over them, outermost first, walks the elements `indices` of
/// `value` as nearly as it can in memory order.
Exprs inMemoryOrder(const Exprs& axes, const Value& value, const Exprs& indices);

/// The converse: the layout in which a loop nest over `axes` walks the elements `indices` in order.
std::vector<int> layoutFollowing(const Exprs& axes, const Exprs& indices);

/// An operand of a matmul, and the array that a template would like it to be.
struct Operand {
  Expr* body;
  /// Each may have any stride, or none.
  Exprs batch;
  /// Outermost first. The axes of each count as one flattened dimension; the last is contiguous.
  std::vector<Exprs> dimensions;
  /// Whether its two dimensions will do in either order.
  bool transposable = false;

  Exprs axes() const;
};

/// Those that are not over constants alone.
std::vector<Operand> streamedOperandsOf(const Graph& graph, Definition& definition);

}  // namespace smalti::internal::engine
