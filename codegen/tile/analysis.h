#pragma once

// Questions about a Program that the builder, the printer and the lowerings share.

#include "codegen/tile/program.h"

namespace smalti::internal::codegen {

/// The statements nested in one, if it nests any.
const Statements* bodyOf(const Statement& statement);

/// The tile that a statement writes, if it writes one.
Expr tileDefinedBy(const Statement& statement);

/// The pipeline whose tile `expr` is, at any indices.
const Pipeline* pipelineOf(const Program& program, const Expr& expr);

/// The image and input position under the first tap, for the pixel of a tile's `row`.
Exprs windowOrigin(const Patches& patches, const Expr& row);

/// The view that a pipeline copies from, unless its tiles are computed.
const View* viewOf(const Pipeline& pipeline);

/// Where such a pipeline's tile starts along the view's last dimension.
Expr firstColumnOf(const Pipeline& pipeline);

Exprs expressionsOf(const Pipeline& pipeline);
/// Every expression that a running program evaluates, its count of tasks included.
Exprs expressionsOf(const Program& program);

/// The tile axes that occur in `roots`, in the order of their declaration.
Exprs tileAxesOf(const Program& program, const Exprs& roots);

/// A pipeline's source as an expression for one element, whatever its form.
Expr elementOf(const Pipeline& pipeline);

}  // namespace smalti::internal::codegen
