#pragma once

#include <functional>

#include "ops/graph/graph.h"

namespace smalti::internal::engine {

/// Replaces each of a value's axes, inner ones included, by what `rule` makes of it, and each of
/// `from` by `to`, all at once. The value takes the extents of its new axes as its shape. It is not
/// a Conv or a RoutineCall.
void replaceAxes(Value& value, const std::function<Expr(const Expr&)>& rule, Exprs from = {},
                 Exprs to = {});

/// Replaces symbols throughout such a value: in its shape and the extents of its axes too.
void replaceSymbols(Value& value, const Exprs& symbols, const Exprs& sizes);

}  // namespace smalti::internal::engine
