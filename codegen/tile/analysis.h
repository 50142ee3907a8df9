#pragma once

// Questions about a Program that the builder, the printer and the lowerings share.

#include "codegen/tile/program.h"

namespace smalti::codegen {

/// The statements nested in one, if it nests any.
const Statements* bodyOf(const Statement& statement);

/// The tile that a statement writes, if it writes one.
Expr tileDefinedBy(const Statement& statement);

/// The stream whose tile `expr` is, at any indices.
const Stream* streamOf(const Program& program, const Expr& expr);

/// The image and input position under the first tap, for the pixel of a tile's `row`.
Exprs windowOrigin(const Patches& patches, const Expr& row);

/// The view that a stream copies from, unless its tiles are computed.
const View* viewOf(const Stream& stream);

/// Where such a stream's tile starts along the view's last dimension.
Expr firstColumnOf(const Stream& stream);

Exprs expressionsOf(const Stream& stream);
/// Every expression that a running program evaluates, its count of tasks included.
Exprs expressionsOf(const Program& program);

/// The tile axes that occur in `roots`, in the order of their declaration.
Exprs tileAxesOf(const Program& program, const Exprs& roots);

/// A stream's source as an expression for one element, whatever its form.
Expr elementOf(const Stream& stream);

}  // namespace smalti::codegen
