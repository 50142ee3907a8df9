#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {

Array elementwise(const Arrays& operands, const std::function<Expr(const Exprs&)>& function) {
  GraphBuilder& builder = *operands.front().builder;
  Shape shape;
  for (const Array& operand : operands) shape = broadcastShapes(builder, shape, operand.shape);
  const Exprs axes = axesOf(shape);
  const Exprs elements =
      mapped(operands, [&](const Array& operand) { return broadcastAt(operand, axes); });
  const Expr body = function(elements);
  const auto model = std::find_if(operands.begin(), operands.end(), [&](const Array& operand) {
    return computeType(operand.type) == body.type();
  });
  return builder.map(model == operands.end() ? body.type() : model->type, shape,
                     [&](const Exprs&) -> const Expr& { return body; });
}

Array sumOf(const Arrays& terms) {
  Array sum = terms.front();
  for (const Array& term : std::span(terms).subspan(1)) {
    if (term) sum = elementwise({sum, term}, [](const Exprs& x) { return x[0] + x[1]; });
  }
  return sum;
}

Array convert(const Array& input, ElementType type) {
  if (input.type == type && !input.format) return input;
  return input.builder->map(type, input.shape,
                            [&](const Exprs& i) { return cast(input(i), type); });
}

Array convert(const Array& input, const SmallFormat& format, SmallRounding rounding) {
  Array result = input.builder->map(format.carrier(), input.shape, [&](const Exprs& i) {
    return roundTo(format, cast(input(i), input.type), rounding);
  });
  result.format = &format;
  return result;
}

Array reinterpret(const Array& input, ElementType type) {
  if (bytesOf(type) != bytesOf(input.type)) {
    invalidInput("{} and {} differ in width", nameOf(input.type), nameOf(type));
  }
  if (input.type == type) return input;
  for (ElementType side : {input.type, type}) {
    if (side != computeType(side))
      unsupported("the bits of {} cannot be reinterpreted", nameOf(side));
  }
  return input.builder->map(type, input.shape, [&](const Exprs& i) {
    const bool isLogical = type == ElementType::Bool || input.type == ElementType::Bool;
    return isLogical ? cast(input(i), type) : bitcast(input(i), type);
  });
}

}  // namespace smalti::internal::inline ops
