#pragma once

#include "codegen/templates/common/access.h"
#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen {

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

}  // namespace smalti::internal::codegen
