#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {
namespace {

using enum ElementType;

ElementType exactTypeOf(const Array& quantised) {
  return isFloat(quantised.type) ? Float32 : Int32;
}

/// The entry of a scale or zero point that applies at `indices` of an array of `shape`.
Expr parameterAt(const Array& parameter, const Shape& shape, const Exprs& indices, int64_t axis,
                 int64_t block = 0) {
  constexpr std::string_view role = "the scale or zero point";
  if (product(parameter.shape) == 1) return onlyElement(parameter, role);
  if (block < 0) invalidInput("the block size is {}", block);
  if (block == 0 && parameter.rank() > 1) {
    requireBroadcast(parameter, role, shape);
    return broadcastAt(parameter, indices);
  }
  const int position = checkedAxis(axis, static_cast<int>(shape.size()));
  requireShape(parameter, role,
               block ? replaced(shape, position, ceilDivide(shape[position], block))
                     : Shape{shape[position]});
  return parameter(block ? replaced(indices, position, indices[position] / block)
                         : Exprs{indices[position]});
}

Expr zeroPointAt(const Quantisation& it, const Shape& shape, const Exprs& indices,
                 ElementType type) {
  return cast(it.zeroPoint ? parameterAt(it.zeroPoint, shape, indices, it.axis, it.block) : 0,
              type);
}

Expr rounded(const Expr& real, const Expr& zeroPoint, ElementType type, const Quantisation& it) {
  const Expr shifted = (isFloat(type) ? real : apply(Op::RoundEven, {real})) + zeroPoint;
  // A cast to an integer saturates.
  return it.format ? roundTo(*it.format, shifted, {it.saturate || isInteger(type)})
                   : cast(shifted, type);
}

Array requantised(const Array& sums, const Quantisation& left, const Quantisation& right,
                  const Quantisation& result) {
  const ElementType type = result.zeroPoint.type;
  return sums.builder->map(type, sums.shape, [&](const Exprs& i) {
    const auto scale = [&](const Quantisation& it) {
      return parameterAt(it.scale, sums.shape, i, it.axis);
    };
    const Expr real = cast(sums(i), Float32) * (scale(left) * scale(right) / scale(result));
    return rounded(real, zeroPointAt(result, sums.shape, i, Float32), type, result);
  });
}

}  // namespace

Array quantise(const Array& input, const Quantisation& it, ElementType type,
               ElementType precision) {
  if (!isInteger(type) && !it.format) invalidInput("cannot quantise to {}", nameOf(type));
  if (!isFloat(precision)) precision = Float32;
  return input.builder->map(type, input.shape, [&](const Exprs& i) {
    const Expr scale = parameterAt(it.scale, input.shape, i, it.axis, it.block);
    const Expr quotient = cast(cast(input(i), precision) / cast(scale, precision), precision);
    return rounded(quotient, zeroPointAt(it, input.shape, i, quotient.type()), type, it);
  });
}

Arrays quantiseDynamically(const Array& input) {
  const Integers all = axesFrom(0, input.rank());
  const Array low = reduce(input, Reduction::Minimum, all, false),
              high = reduce(input, Reduction::Maximum, all, false);
  const Array scale = elementwise({low, high}, [](const Exprs& x) {
    const Expr step = (maximum(x[1], 0) - minimum(x[0], 0)) / 255;
    return where(equal(step, 0), 1, step);
  });
  const Array zero = elementwise({low, scale}, [](const Exprs& x) {
    return cast(apply(Op::RoundEven, {-minimum(x[0], 0) / x[1]}), UInt8);
  });
  return {quantise(input, {scale, zero}, UInt8, Float32), scale, zero};
}

Array dequantise(const Array& input, const Quantisation& it, ElementType type) {
  return input.builder->map(type, input.shape, [&](const Exprs& i) {
    const ElementType wide = exactTypeOf(input);
    const Expr steps = cast(input(i), wide) - zeroPointAt(it, input.shape, i, wide);
    return cast(steps, Float32) * parameterAt(it.scale, input.shape, i, it.axis, it.block);
  });
}

Array centred(const Array& input, const Array& zeroPoint, int64_t axis) {
  const ElementType wide = exactTypeOf(input);
  return input.builder->map(wide, input.shape, [&](const Exprs& i) {
    return cast(input(i), wide) - zeroPointAt({{}, zeroPoint, axis}, input.shape, i, wide);
  });
}

Array dequantisedProduct(const Array& sums, const Array& leftScale, const Array& rightScale,
                         const Array& bias) {
  const Array real = elementwise({sums, leftScale, rightScale}, [](const Exprs& x) {
    return cast(x[0], x[1].type()) * (x[1] * x[2]);
  });
  return sumOf({real, bias});
}

Array quantisedMatmul(const Array& left, const Quantisation& ofLeft, const Array& right,
                      const Quantisation& ofRight, const Quantisation& ofResult) {
  const Array sums =
      matmul(centred(left, ofLeft.zeroPoint, -2), centred(right, ofRight.zeroPoint, -1),
             isFloat(left.type) ? Float32 : exactTypeOf(right));
  return requantised(sums, {ofLeft.scale, {}, -2}, {ofRight.scale, {}, -1},
                     {ofResult.scale, ofResult.zeroPoint, -2, 0, ofResult.zeroPoint.format});
}

Array quantisedConv(const Array& input, const Quantisation& ofInput, const Array& weight,
                    const Quantisation& ofWeight, const Array& bias, const Quantisation& ofResult,
                    const WindowOptions& options, int64_t groups) {
  onlyElement(ofInput.scale, "the input's scale");
  const Array sums = conv(centred(input, ofInput.zeroPoint, 1),
                          centred(weight, ofWeight.zeroPoint, 0), bias, options, groups);
  return requantised(sums, ofInput, {ofWeight.scale, {}, 1}, ofResult);
}

}  // namespace smalti::internal::inline ops
