#pragma once

#include "ops/expr/expr.h"

namespace smalti::internal::codegen {

/// The extent of a tile axis, which is a constant.
inline int64_t lengthOf(const ops::Expr& position) { return position.extent().integer().value(); }

}  // namespace smalti::internal::codegen
