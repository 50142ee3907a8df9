#pragma once

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// A matmul with weights for its right operand, as rows, columns and depth.
struct Dense {
  Exprs rows;
  Exprs columns;
  double depth;
};

std::optional<Dense> asDense(const codegen::Kernel& kernel);

double typicalCount(const Exprs& axes);

/// The row-major position along several axes.
Expr flat(const Exprs& axes);

}  // namespace smalti::internal::engine
