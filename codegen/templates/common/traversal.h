#pragma once

#include "codegen/templates/common/access.h"
#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen {

/// A kernel's axes as a matrix whose columns are neighbours in memory.
struct Order {
  Exprs rows;
  Exprs columns;
};

/// Takes as columns as many of the innermost axes as every offset treats as one.
Order mergeInnermost(const Exprs& axes, const Exprs& offsets);

/// Whether `offset` is contiguous along one of `axes`, and takes long steps along the last.
bool crosses(const Expr& offset, const Exprs& axes, const SymbolValues& sizes);

/// Writes the statements for one tile of points; `lanes` are that tile's axes.
using PointWork = std::function<void(Builder& b, const Point& point, const Exprs& lanes)>;

/// Programs that do independent work at every point of the kernel's axes, in an order that suits
/// the `offsets` accessed there, of which the first matters most. `cost` is the work at one point,
/// counted in loads.
Candidates traversals(const Problem& problem, const std::string& name, const Exprs& offsets,
                      int64_t cost, const PointWork& work);

/// Calls `body` with successive tiles of positions below `count`, `lane` being the position in a
/// tile. Only the last, partial tile has a mask other than true.
void sweep(Builder& b, const Expr& count, const Expr& lane,
           const std::function<void(const Expr& position, const Expr& mask)>& body);

/// The same on a CPU, where `body` gets the tile axis too: `width` wide, and then only as wide as
/// the rest needs, since masked stores are slow.
void sweepVectors(
    Builder& b, const Target& target, const Expr& count, int64_t width,
    const std::function<void(const Expr& position, const Expr& mask, const Expr& lane)>& body);

}  // namespace smalti::internal::codegen
