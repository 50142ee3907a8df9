// Resize. Coordinates are exact fractions of Index expressions, so no tie depends on rounding and
// the common cases simplify: doubling with the nearest neighbour reads input[i / 2].

#include <cmath>
#include <numeric>

#include "ops/library/common/scalar_functions.h"
#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {
namespace {

using Coordinates = ResizeOptions::Coordinates;
using Rounding = ResizeOptions::Rounding;

/// Axes are interpolated in one Map while it has at most this many Loads.
constexpr int64_t loadsPerPass = 16;
constexpr int64_t tapLimit = 512;
/// Of the fractions that scales are taken for.
constexpr int64_t denominatorLimit = 4096;

struct Fraction {
  Expr numerator;
  Expr denominator = 1;  ///< Positive

  Fraction times(const Expr& factor) const { return {numerator * factor, denominator}; }
  Expr floor() const { return numerator / denominator; }
  Expr ceil() const { return ceilDivide(numerator, denominator); }
  Expr real(ElementType type) const { return cast(numerator, type) / cast(denominator, type); }
};

Fraction reduced(const Expr& numerator, const Expr& denominator) {
  if (numerator % denominator == 0) return {numerator / denominator};
  if (isTrue(numerator > 0) && denominator % numerator == 0) return {1, denominator / numerator};
  const int64_t common = std::gcd(knownMultiple(numerator), knownMultiple(denominator));
  return {numerator / common, denominator / common};
}

/// The simplest fraction that a float stands for: 0.6f is 3/5.
Fraction fractionOf(double value) {
  if (!(std::abs(value) < 1e9)) invalidInput("a scale or a region holds {}", value);
  for (int64_t denominator = 1; denominator <= denominatorLimit; ++denominator) {
    const int64_t numerator = std::llround(value * denominator);
    if (static_cast<float>(1.0 * numerator / denominator) == static_cast<float>(value))
      return {numerator, denominator};
  }
  return reduced(std::llround(value * 0x1p24), 1 << 24);
}

/// The product is rounded to float32 before it is floored, as in ONNX Runtime: 10 * 0.7f is 7, and
/// 100 * 0.53f is 52. A symbolic length is assumed to be one at which `fraction` gives the same.
Expr scaledLength(GraphBuilder& builder, const Expr& length, double scale,
                  const Fraction& fraction) {
  if (const auto known = length.integer()) {
    const float rounded = static_cast<float>(*known) * static_cast<float>(scale);
    // Float32 does not have every integer beyond this.
    if (std::max<double>(rounded, *known) < 0x1p24) return static_cast<int64_t>(rounded);
  }
  const Expr scaled = fraction.times(length).floor();
  const bool isExact = std::fmod(scale * denominatorLimit, 1) == 0;
  if (length.integer() || isExact) return scaled;
  // Rounding lifts a product that is short of an integer by 2^-25 of it, and none short by 2^-24.
  const int shift = 23 - std::ilogb(scale);
  const Expr exact = length * std::llround(std::ldexp(scale, shift)), unit = int64_t{1} << shift;
  builder.require(equal((exact + exact / (1 << 25)) / unit, scaled) &
                      equal((exact + exact / (1 << 24)) / unit, scaled),
                  "a scale of {} needs the input's shape to be pinned", static_cast<float>(scale));
  return scaled;
}

struct ResizedAxis {
  int position;
  Expr input, output;
  Fraction scale;
  Fraction regionStart{0}, regionEnd{1};
};

void keepAspect(std::vector<ResizedAxis>& axes, bool notLarger) {
  Fraction chosen = axes.front().scale;
  for (const ResizedAxis& axis : axes) {
    const Expr isSmaller =
        axis.scale.numerator * chosen.denominator < chosen.numerator * axis.scale.denominator;
    if (!isSmaller.integer())
      unsupported("keeping the aspect ratio needs the input's shape to be pinned");
    if (isTrue(isSmaller) == notLarger) chosen = axis.scale;
  }
  for (ResizedAxis& axis : axes) {
    axis.scale = chosen;
    axis.output =
        (axis.input * chosen.numerator * 2 + chosen.denominator) / (chosen.denominator * 2);
  }
}

std::vector<ResizedAxis> resizedAxes(const Array& input, const ResizeOptions& options) {
  const Integers listed = options.axes.empty() ? axesFrom(0, input.rank()) : options.axes;
  const size_t count = listed.size();
  const bool crops = options.coordinates == Coordinates::Crop;
  if (options.scales.size() + options.sizes.size() != count ||
      (!options.scales.empty() && !options.sizes.empty())) {
    invalidInput("{} needs either {} scales or as many sizes, but has {} and {}",
                 toString(input.shape), count, options.scales.size(), options.sizes.size());
  }
  if (crops && options.region.size() != 2 * count) invalidInput("roi needs {} entries", 2 * count);
  std::vector<ResizedAxis> axes;
  for (int position : checkedAxes(listed, input.rank())) {
    const size_t k = axes.size();
    ResizedAxis axis{position, input.shape[position]};
    if (options.sizes.empty()) {
      axis.scale = fractionOf(options.scales[k]);
      if (!isTrue(axis.scale.numerator > 0)) invalidInput("a scale is {}", options.scales[k]);
      axis.output = scaledLength(*input.builder, axis.input, options.scales[k], axis.scale);
    } else {
      axis.output = options.sizes[k];
      const Expr isSame = equal(axis.input, axis.output);
      input.builder->require(isSame | ((axis.input > 0) & (axis.output >= 0)),
                             "cannot resize {} to {}", toString(input.shape),
                             toString(options.sizes));
      axis.scale = isTrue(isSame) ? Fraction{1} : reduced(axis.output, axis.input);
    }
    if (crops) {
      axis.regionStart = fractionOf(options.region[k]);
      axis.regionEnd = fractionOf(options.region[count + k]);
    }
    axes.push_back(axis);
  }
  if (!options.sizes.empty() && options.aspect != ResizeOptions::Aspect::Stretch) {
    keepAspect(axes, options.aspect == ResizeOptions::Aspect::NotLarger);
  }
  std::erase_if(axes, [](const ResizedAxis& axis) {
    return axis.scale.numerator == axis.scale.denominator && axis.regionStart.numerator == 0 &&
           axis.regionEnd.numerator == axis.regionEnd.denominator;
  });
  return axes;
}

/// Where output position `i` lies in the input.
Fraction sourceOf(const ResizedAxis& axis, const Expr& i, Coordinates coordinates) {
  const auto& [up, down] = axis.scale;
  const Expr last = axis.input - 1, steps = maximum(axis.output - 1, 1);
  const Expr halfPixel = (i * 2 + 1) * down - up;
  switch (coordinates) {
    case Coordinates::HalfPixel: return {halfPixel, up * 2};
    case Coordinates::PyTorchHalfPixel: return {where(axis.output > 1, halfPixel, 0), up * 2};
    case Coordinates::HalfPixelSymmetric:
      return {halfPixel + axis.input * up - axis.output * down, up * 2};
    case Coordinates::HalfPixelForNearest: return {halfPixel + up, up * 2};
    case Coordinates::Asymmetric: return {i * down, up};
    case Coordinates::AlignCorners: return reduced(last, steps).times(i);
    case Coordinates::Crop: break;
  }
  const Expr start = axis.regionStart.numerator * axis.regionEnd.denominator;
  const Expr end = axis.regionEnd.numerator * axis.regionStart.denominator;
  const Expr halfSteps = where(axis.output > 1, i * 2, 1);
  return {(start * steps * 2 + (end - start) * halfSteps) * last,
          axis.regionStart.denominator * axis.regionEnd.denominator * steps * 2};
}

Expr nearest(const ResizedAxis& axis, const Fraction& source, Rounding rounding) {
  const auto& [numerator, denominator] = source;
  switch (rounding) {
    case Rounding::HalfDown: return Fraction{numerator * 2 - denominator, denominator * 2}.ceil();
    case Rounding::HalfUp: return Fraction{numerator * 2 + denominator, denominator * 2}.floor();
    case Rounding::Down: return source.floor();
    case Rounding::Up: return source.ceil();
    case Rounding::ByDirection: break;
  }
  return where(axis.scale.numerator < axis.scale.denominator, source.ceil(), source.floor());
}

/// Antialiasing widens the filter by 1 / scale when shrinking.
double filterScale(const ResizedAxis& axis, const ResizeOptions& options) {
  if (!options.antialias || isTrue(axis.scale.numerator >= axis.scale.denominator)) return 1;
  const auto scale = axis.scale.real(ElementType::Float64).real();
  if (!scale) unsupported("antialiasing to given sizes needs the input's shape to be pinned");
  return *scale;
}

int64_t tapCount(const ResizedAxis& axis, const ResizeOptions& options) {
  if (options.interpolation == Interpolation::Nearest) return 1;
  const double radius = options.interpolation == Interpolation::Linear ? 1 : 2;
  const double taps = 2 * std::ceil(radius / filterScale(axis, options));
  if (taps > tapLimit)
    unsupported("antialiasing needs {} taps, and the limit is {}", taps, tapLimit);
  return static_cast<int64_t>(taps);
}

Expr interpolate(const Array& input, std::span<const ResizedAxis> axes, const Exprs& indices,
                 const ResizeOptions& options, ElementType type) {
  if (axes.empty()) return cast(input(indices), type);
  const ResizedAxis& axis = axes.front();
  const Fraction source = sourceOf(axis, indices[axis.position], options.coordinates);
  const auto element = [&](const Expr& index) {
    // An index moves one way, so its ends show whether it can leave the input.
    const auto isInside = [&](const Expr& at) {
      return isTrue(within(substitute(index, {indices[axis.position]}, {at}), axis.input));
    };
    const bool inside =
        !indices[axis.position].integer() && isInside(0) && isInside(axis.output - 1);
    const Expr position = inside ? index : clamp(index, 0, axis.input - 1);
    return interpolate(input, axes.subspan(1), replaced(indices, axis.position, position), options,
                       type);
  };
  if (options.interpolation == Interpolation::Nearest)
    return element(nearest(axis, source, options.rounding));

  const Expr phase = Fraction{source.numerator % source.denominator, source.denominator}.real(type);
  const int64_t radius = tapCount(axis, options) / 2;
  const double scale = filterScale(axis, options);
  Expr sum = realConstant(type, 0), weights = sum;
  for (int64_t tap = 1 - radius; tap <= radius; ++tap) {
    const Expr distance = (tap > 0 ? tap - phase : phase - tap) * scale,
               index = source.floor() + tap;
    Expr weight = options.interpolation == Interpolation::Cubic
                      ? cubicWeight(distance, options.cubicCoefficient)
                  : scale == 1 ? 1.0 - distance
                               : maximum(1.0 - distance, 0.0);
    if (options.excludeOutside) weight = where(within(index, axis.input), weight, 0.0);
    sum = sum + element(index) * weight;
    weights = weights + weight;
  }
  return options.excludeOutside || scale != 1 ? sum / weights : sum;
}

}  // namespace

Array resize(const Array& input, const ResizeOptions& options) {
  GraphBuilder& builder = *input.builder;
  std::vector<ResizedAxis> axes = resizedAxes(input, options);
  Shape shape = input.shape;
  for (const ResizedAxis& axis : axes) shape[axis.position] = axis.output;
  if (product(shape) == 0) return builder.map(input.type, shape, {});
  const bool blends = options.interpolation != Interpolation::Nearest;
  const ElementType wide =
      !blends || isFloat(input.type) ? computeType(input.type) : ElementType::Float64;

  // Dividing by a size that only a run knows is slow. The last axis then has a pass of its own,
  // before the others have grown, and they divide once for each line.
  const bool lastApart = blends && axes.size() > 1 && axes.back().position == input.rank() - 1 &&
                         !axes.back().scale.numerator.integer();
  if (lastApart) std::rotate(axes.begin(), axes.end() - 1, axes.end());

  Array result = input;
  for (size_t begin = 0, end = 0; begin < axes.size(); begin = end) {
    int64_t loads = tapCount(axes[end++], options);
    if (lastApart && begin == 0) loads = loadsPerPass;
    while (end < axes.size() && (loads *= tapCount(axes[end], options)) <= loadsPerPass) ++end;
    const auto pass = std::span(axes).subspan(begin, end - begin);
    const bool isLast = end == axes.size();
    Shape passShape = result.shape;
    for (const ResizedAxis& axis : pass) passShape[axis.position] = axis.output;
    result = builder.map(isLast ? input.type : wide, passShape, [&](const Exprs& i) {
      Expr value = interpolate(result, pass, i, options, wide);
      if (!isLast) return value;
      if (blends && !isFloat(input.type)) value = apply(Op::RoundEven, {value});
      if (options.coordinates != Coordinates::Crop) return value;
      for (const ResizedAxis& axis : axes) {
        const auto [numerator, denominator] = sourceOf(axis, i[axis.position], options.coordinates);
        value = where(within(numerator, (axis.input - 1) * denominator + 1), value,
                      realConstant(wide, options.outsideValue));
      }
      return value;
    });
  }
  return result;
}

}  // namespace smalti::internal::inline ops
