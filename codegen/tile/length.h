#pragma once

#include "ops/expr/expr.h"

namespace smalti::internal::codegen {

/// The extent of a tile axis, which is a constant.
inline int64_t lengthOf(const ops::Expr& position) { return position.extent().integer().value(); }

constexpr int64_t divideUp(int64_t count, int64_t by) { return (count + by - 1) / by; }
constexpr int64_t roundUp(int64_t count, int64_t to) { return divideUp(count, to) * to; }

}  // namespace smalti::internal::codegen
