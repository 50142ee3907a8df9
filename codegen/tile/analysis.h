#pragma once

// Questions about a Program that the builder, the printer and the lowerings share.

#include "codegen/tile/program.h"
#include "ops/expr/expr_queries.h"

namespace smalti::internal::codegen {

/// The statements nested in one, if it nests any.
const Statements* bodyOf(const Statement& statement);

/// A program's statements of one kind, in order.
template <class Kind>
std::vector<const Kind*> statementsOf(const Program& program) {
  std::vector<const Kind*> found;
  forEachStatement(program.body, [&](const Statement& statement) {
    if (const auto* one = std::get_if<Kind>(&statement.kind())) found.push_back(one);
  });
  return found;
}

/// The tile that a statement writes, if it writes one.
Expr tileDefinedBy(const Statement& statement);

/// The pipeline whose tile `expr` is, at any indices.
const Pipeline* pipelineOf(const Program& program, const Expr& expr);

/// The position of that pipeline, which must exist.
int pipelineIndexOf(const Program& program, const Expr& expr);

/// The type in which a Dot on a GPU multiplies: that of its right operand's pipeline.
ElementType operandTypeOf(const Program& program, const Dot& dot);

/// The view that a pipeline copies from, unless its tiles are computed.
const View* viewOf(const Pipeline& pipeline);

/// Where an element of such a pipeline's tile lies in the view, outermost dimension first.
struct Coordinates {
  Exprs origin;   ///< For Patches, under the filter's first tap
  Exprs offsets;  ///< From there to the step's tap, along each window
};
Coordinates coordinatesOf(const Pipeline& pipeline, const Expr& row, const Expr& column);

/// Every expression that a running program evaluates, its count of tasks included.
Exprs expressionsOf(const Program& program);

/// Whether a device without Float64 cannot run the program.
bool usesFloat64(const Program& program);

/// The tile axes that occur in `roots`, in the order of their declaration.
Exprs tileAxesOf(const Program& program, const Exprs& roots);

/// A pipeline's source as an expression for one element, whatever its form.
Expr elementOf(const Pipeline& pipeline);

/// The extent of a tile axis, which is a constant.
inline int64_t lengthOf(const Expr& position) { return position.extent().integer().value(); }

constexpr int64_t divideUp(int64_t count, int64_t by) { return (count + by - 1) / by; }
constexpr int64_t roundUp(int64_t count, int64_t to) { return divideUp(count, to) * to; }

}  // namespace smalti::internal::codegen
