#pragma once

// Questions about a Program that the builder, the printer and the lowerings share.

#include "codegen/tile/program.h"

namespace smalti::codegen {

/// The statements nested in one, if it nests any.
const Statements* bodyOf(const Statement& statement);

/// The view that a stream copies from, unless its tiles are computed.
const View* viewOf(const Stream& stream);

Exprs expressionsOf(const Stream& stream);
/// Every expression that a running program evaluates, its count of tasks included.
Exprs expressionsOf(const Program& program);

/// The tile axes that occur in `roots`, in the order of their declaration.
Exprs tileAxesOf(const Program& program, const Exprs& roots);

/// A stream's source as an expression for one element, whatever its form.
Expr elementOf(const Stream& stream);

}  // namespace smalti::codegen
