#include "ops/library/common/positions.h"

namespace smalti::internal::inline ops {

Positions::Positions(const Array& indices) : indices_(indices) {
  const auto* constant = std::get_if<Constant>(&indices.builder->graph()[indices.id].definition);
  if (!constant || constant->tensor.elements() == 0) return;
  Bounds found{Bounds::unbounded, -Bounds::unbounded};
  for (int64_t i = 0; i < constant->tensor.elements(); ++i) {
    const int64_t index = constant->tensor.integerAt(i);
    found = {std::min(found.low, index), std::max(found.high, index)};
  }
  range_ = found;
}

Expr Positions::at(const Exprs& place, const Expr& size) const {
  GraphBuilder& builder = *indices_.builder;
  builder.require(size > 0, "cannot index an empty axis");
  const Expr integer = indices_(place);
  if (const auto index = builder.asIndex(integer)) {
    if (!collect(*index, Op::Axis).empty())
      return checkedIndex(where(*index < 0, *index + size, *index), size);
    builder.require((*index >= -size) & (*index < size),
                    "index {} is out of range for a dimension of {}", toString(*index),
                    toString(size));
    return where(*index < 0, *index + size, *index);
  }
  const Expr wide = cast(integer, ElementType::Int64);
  const Expr wrapped =
      range_.low >= 0 ? wide : where(wide < 0, wide + cast(size, ElementType::Int64), wide);
  if (!isTrue((range_.low >= -size) & (range_.high < size))) return checkedIndex(wrapped, size);
  // The clamp changes no value, and tells the index algebra the bounds.
  return clamp(cast(wrapped, ElementType::Index), 0, size - 1);
}

}  // namespace smalti::internal::inline ops
