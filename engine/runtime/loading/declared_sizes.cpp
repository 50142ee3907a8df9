#include "engine/runtime/loading/declared_sizes.h"

#include <algorithm>

namespace smalti::internal::engine {

bool admits(const Expr& declared, int64_t size) {
  const Bounds bounds = declared.bounds();
  return (size >= bounds.low && size <= bounds.high) ||
         (size == 0 && bounds.high >= Bounds::unbounded);
}

bool hasFreeDimensions(const importers::Declarations& inputs) {
  return std::ranges::any_of(inputs, [](const importers::Declaration& input) {
    return mayLackRank(input) || !staticSizes(input.shape);
  });
}

bool mayPin(const importers::Declarations& inputs, const Operands& operands) {
  for (SlotId slot = 0; slot < std::ssize(inputs); ++slot) {
    if (!mayLackRank(inputs[slot]) &&
        !std::ranges::equal(inputs[slot].shape, operands.viewOf(slot)->shape, admits))
      return false;
  }
  return hasFreeDimensions(inputs);
}

}  // namespace smalti::internal::engine
