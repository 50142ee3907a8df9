// Operators that make tensors out of sizes and positions.

#include <cmath>
#include <numbers>

#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {
namespace {

Array realRange(const Array& start, const Array& limit, const Array& step) {
  GraphBuilder& builder = *start.builder;
  const auto first = builder.constantOf(start), stride = builder.constantOf(step);
  if (!first || !stride) unsupported("a range of floats needs a constant start and step");
  const double from = first->realAt(0), by = stride->realAt(0);
  if (by == 0) invalidInput("the step is zero");
  Expr count;
  if (const auto last = builder.constantOf(limit)) {
    double steps = (last->realAt(0) - from) / by;
    if (start.type != ElementType::Float64) steps = static_cast<float>(steps);
    if (!(steps < 0x1p62)) invalidInput("the range has {} elements", steps);
    count = static_cast<int64_t>(std::max(std::ceil(steps), 0.0));
  } else {
    const Array steps =
        elementwise({limit}, [&](const Exprs& x) { return apply(Op::Ceil, {(x[0] - from) / by}); });
    count = maximum(builder.sizesOf(convert(steps, ElementType::Int64), "the limit")[0], 0);
  }
  return builder.map(start.type, {count}, [&](const Exprs& i) {
    return cast(i[0], computeType(start.type)) * by + from;
  });
}

}  // namespace

Array shapeOf(const Array& input, int64_t begin, int64_t end) {
  const int64_t rank = input.rank();
  const auto clamped = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const Exprs sizes = part(input.shape, clamped(begin), std::max(clamped(begin), clamped(end)));
  return input.builder->literal(ElementType::Int64, {sizes.size()}, sizes);
}

Array filled(const Shape& shape, const Array& element) {
  for (const Expr& size : shape) {
    element.builder->require(size >= 0, "shape {} has a negative dimension", toString(shape));
  }
  const Expr value = onlyElement(element, "the value");
  return element.builder->map(element.type, shape,
                              [&](const Exprs&) -> const Expr& { return value; });
}

Array range(const Array& start, const Array& limit, const Array& step) {
  GraphBuilder& builder = *start.builder;
  for (const Array* operand : {&start, &limit, &step}) onlyElement(*operand, "an operand");
  if (isFloat(start.type)) return realRange(start, limit, step);
  const Expr from = builder.sizesOf(start, "the start")[0],
             to = builder.sizesOf(limit, "the limit")[0];
  const Expr by = builder.sizesOf(step, "the step")[0];
  const bool falls = isTrue(by < 0);
  builder.require(falls ? by < 0 : by > 0, "the step is {}", toString(by));
  const Expr count = maximum(falls ? ceilDivide(from - to, -by) : ceilDivide(to - from, by), 0);
  return builder.map(start.type, {count}, [&](const Exprs& i) { return from + i[0] * by; });
}

Array melWeights(GraphBuilder& builder, ElementType type, int64_t bands, int64_t length,
                 int64_t rate, double lowHertz, double highHertz) {
  if (bands < 0 || length < 0 || rate < 1 ||
      !(lowHertz >= 0 && lowHertz <= highHertz && highHertz <= rate)) {
    invalidInput("{} bands from {} to {} Hz do not fit {} samples at {} Hz", bands, lowHertz,
                 highHertz, length, rate);
  }
  // The edges of the triangles are evenly spaced in mels, which are logarithmic in 700 + hertz.
  const double low = std::log1p(lowHertz / 700),
               step = (std::log1p(highHertz / 700) - low) / (bands + 2.0);
  return builder.map(type, {length / 2 + 1, bands}, [&](const Exprs& i) {
    const auto edge = [&](int k) {
      const Expr hertz =
          (apply(Op::Exp, {cast(i[1] + k, ElementType::Float64) * step + low}) - 1.0) * 700.0;
      return apply(Op::Floor, {hertz * (length + 1.0) / rate});
    };
    const Expr bin = cast(i[0], ElementType::Float64), left = edge(0), centre = edge(1),
               right = edge(2);
    const Expr slope =
        where(bin < centre, (bin - left) / (centre - left), (right - bin) / (right - centre));
    return cast(where(equal(bin, centre), 1.0, where((bin > left) & (bin < right), slope, 0.0)),
                type);
  });
}

Array cosineWindow(GraphBuilder& builder, ElementType type, Taper taper, const Expr& size,
                   bool periodic) {
  builder.require(size >= 0, "the size is {}", toString(size));
  const ElementType real = type == ElementType::Float64 ? type : ElementType::Float32;
  const Expr period = periodic ? size : size - 1;
  // Written in the square of a sine, the windows have no terms that cancel.
  return builder.map(type, {size}, [&](const Exprs& i) {
    const Expr phase = cast(minimum(i[0], period - i[0]), real) / cast(maximum(period, 1), real);
    const Expr sine = apply(Op::Sin, {phase * std::numbers::pi});
    const Expr hann = where(period > 0, sine * sine, 1.0);
    return cast(taper == Taper::Hann      ? hann
                : taper == Taper::Hamming ? (hann * 21.0 + 2.0) / 23.0
                                          : hann * (hann * 16.0 + 9.0) / 25.0,
                type);
  });
}

Array affineGrid(const Array& theta, const Shape& size, bool alignCorners) {
  if (size.size() != 4 && size.size() != 5)
    invalidInput("size is {}, but needs 4 or 5 entries", toString(size));
  const Shape pixels = part(size, 2);
  const int rank = static_cast<int>(pixels.size());
  requireShape(theta, "theta", {size[0], rank, rank + 1});
  for (const Expr& extent : pixels)
    theta.builder->require(extent >= 0, "size {} has a negative entry", toString(size));
  const ElementType real = computeType(theta.type);
  // In [-1, 1]. A single pixel is both corners, and ONNX Runtime takes it for the last.
  const auto coordinate = [&](const Expr& pixel, const Expr& extent) {
    const Expr steps = alignCorners ? maximum(extent - 1, 1) : extent;
    return cast(pixel * 2 + 1 - extent + where(boolean(alignCorners) & (extent < 2), 1, 0), real) /
           cast(steps, real);
  };
  return theta.builder->map(theta.type, join(join({size[0]}, pixels), {rank}), [&](const Exprs& i) {
    Expr sum = theta({i[0], i.back(), rank});
    // The columns of theta are x, y and z, so they begin with the innermost dimension.
    for (int k = 0; k < rank; ++k)
      sum = sum + theta({i[0], i.back(), k}) * coordinate(i[rank - k], pixels[rank - 1 - k]);
    return sum;
  });
}

Array eyeLike(const Array& input, ElementType type, int64_t diagonal) {
  checkRank(input, "input", 2, 2);
  return input.builder->map(type, input.shape,
                            [&](const Exprs& i) { return equal(i[1] - i[0], diagonal); });
}

Array oneHot(const Array& indices, const Expr& depth, const Array& values, int64_t axis) {
  const int position = checkedAxis(axis, indices.rank() + 1);
  requireShape(values, "values", {2});
  indices.builder->require(depth >= 0, "the depth is {}", toString(depth));
  return indices.builder->map(
      values.type, inserted(indices.shape, position, depth), [&](const Exprs& i) {
        const Expr hot = cast(indices(without(i, position)), ElementType::Int64);
        const auto is = [&](const Expr& index) {
          return equal(hot, cast(index, ElementType::Int64));
        };
        return where(is(i[position]) | is(i[position] - depth), values({1}), values({0}));
      });
}

}  // namespace smalti::internal::inline ops
