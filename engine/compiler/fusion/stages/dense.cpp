#include "engine/compiler/fusion/stages/dense.h"

#include "codegen/templates/common/access.h"
#include "codegen/templates/gpu/conv/depthwise.h"
#include "engine/compiler/passes/analysis/queries.h"

namespace smalti::internal::engine {

using namespace codegen;

std::optional<Dense> asDense(const Kernel& kernel) {
  const auto fixed = [](const Exprs& axes) { return countOf(axes).integer().value_or(0) > 0; };
  if (const auto* it = std::get_if<Contract>(&kernel.anchor)) {
    if (!varying(it->batch).empty() || !fixed(it->columns) || !fixed(it->depth) ||
        !isPackable(kernel, it->right)) {
      return std::nullopt;
    }
    return Dense{it->rows, it->columns, typicalCount(it->depth)};
  }
  const auto* conv = std::get_if<Conv>(&kernel.anchor);
  if (!conv || conv->groups != 1 || isUnrollableDepthwise(*conv)) return std::nullopt;
  Exprs rows = {conv->batch}, depth = {conv->groupChannel};
  for (const Window& window : conv->windows) {
    rows.push_back(window.output);
    depth.push_back(window.tap);
  }
  if (!fixed({conv->feature}) || !fixed(depth) || !isPackable(kernel, conv->weight))
    return std::nullopt;
  return Dense{rows, {conv->feature}, typicalCount(depth)};
}

double typicalCount(const Exprs& axes) { return typicalSize(countOf(axes)); }

Expr flat(const Exprs& axes) { return flatten(asIndices(axes), extentsOf(axes)); }

}  // namespace smalti::internal::engine
