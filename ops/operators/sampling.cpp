// Sampling at coordinates that come from data.

#include "ops/operators/scalar_functions.h"
#include "ops/operators/sliding_window.h"

namespace smalti::ops {
namespace {

constexpr int spatialRankLimit = 3;

class Sampler {
 public:
  Sampler(const Array& input, ElementType type, Interpolation interpolation, PadMode padding,
          bool alignCorners)
      : input_(input),
        type_(type),
        interpolation_(interpolation),
        padding_(padding),
        margin_(alignCorners ? 0 : 0.5) {
    if (input.rank() - 2 > spatialRankLimit)
      unsupported("input {} has more than {} spatial dimensions", toString(input.shape),
                  spatialRankLimit);
    input.builder->require(product(part(input.shape, 2)) > 0, "input {} has no pixels",
                           toString(input.shape));
  }

  /// From [-1, 1] to pixels.
  Expr pixelOf(const Expr& coordinate, int dimension) const {
    return (coordinate + 1.0) * 0.5 * (cast(input_.shape[2 + dimension] - 1, type_) + 2 * margin_) -
           margin_;
  }

  /// Interpolates over the dimensions after `indices`. `point` has a coordinate in pixels for each
  /// spatial dimension.
  Expr sample(const Exprs& indices, const Exprs& point, const Expr& inside = boolean(true)) const {
    if (indices.size() == input_.rank()) {
      return cast(guardedWhere(inside, input_(indices), integerConstant(input_.type, 0)), type_);
    }
    const Expr& size = input_.shape[indices.size()];
    const Expr last = cast(size - 1, type_);
    Expr x = point[indices.size() - 2];
    if (interpolation_ != Interpolation::Cubic) x = padded(x, last);
    const auto element = [&](const Expr& whole) {
      const Expr place = interpolation_ == Interpolation::Cubic ? padded(whole, last) : whole;
      const Expr index =
          clamp(cast(cast(place, ElementType::Int32), ElementType::Index), 0, size - 1);
      const Expr exists =
          padding_ == PadMode::Constant ? (place >= 0.0) & (place <= last) : boolean(true);
      return sample(join(indices, {index}), point, inside & exists);
    };
    if (interpolation_ == Interpolation::Nearest) return element(apply(Op::RoundEven, {x}));
    const Expr below = apply(Op::Floor, {x}), phase = x - below;
    if (interpolation_ == Interpolation::Linear)
      return element(below) * (1.0 - phase) + element(below + 1.0) * phase;
    Expr sum = realConstant(type_, 0);
    for (int tap = -1; tap <= 2; ++tap)
      sum = sum + element(below + tap) * cubicWeight(phase - tap, -0.75);
    return sum;
  }

 private:
  Expr padded(const Expr& x, const Expr& last) const {
    if (padding_ == PadMode::Constant) return x;
    if (padding_ == PadMode::Edge) return clamp(x, 0.0, last);
    const Expr width = maximum(last + 2 * margin_, 1.0);
    const Expr forward = abs(x + margin_) % (width * 2.0);
    return clamp(minimum(forward, width * 2.0 - forward) - margin_, 0.0, last);
  }

  const Array& input_;
  ElementType type_;
  Interpolation interpolation_;
  PadMode padding_;
  double margin_;  ///< From the centre of an outermost pixel to the coordinate -1 or 1
};

}  // namespace

Array gridSample(const Array& input, const Array& grid, Interpolation interpolation,
                 PadMode padding, bool alignCorners) {
  checkRank(input, "input", 3);
  checkRank(grid, "grid", input.rank(), input.rank());
  const int rank = input.rank() - 2;
  const Shape outputs = part(grid.shape, 1, rank + 1);
  requireShape(grid, "grid", join(join({input.shape[0]}, outputs), {rank}));
  const ElementType type = isFloat(input.type) ? computeType(input.type) : ElementType::Float64;
  const Sampler sampler(input, type, interpolation, padding, alignCorners);
  return input.builder->map(
      input.type, join(part(input.shape, 0, 2), outputs), [&](const Exprs& i) {
        Exprs point;  // The grid lists the innermost dimension first.
        for (int k = 0; k < rank; ++k)
          point.push_back(
              sampler.pixelOf(cast(grid(join(without(i, 1), {rank - 1 - k})), type), k));
        return sampler.sample(part(i, 0, 2), point);
      });
}

Array regionAlign(const Array& input, const Array& regions, const Array& images,
                  const RegionOptions& options) {
  checkRank(input, "input", 4, 4);
  checkRank(images, "batch_indices", 1, 1);
  requireShape(regions, "rois", {images.shape[0], 4});
  if (options.samples < 1)
    unsupported("a sampling_ratio of {} makes the work depend on data", options.samples);
  const ElementType type = computeType(input.type);
  const Sampler sampler(input, type, Interpolation::Linear, PadMode::Edge, true);
  const Shape shape{images.shape[0], input.shape[1], options.height, options.width};
  const Array sums = input.builder->reduce(
      type, shape, Combiner::Sum, {options.samples, options.samples},
      [&](const Exprs& i, const Exprs& sample) {
        Exprs point;
        Expr isNear = boolean(true);
        for (int k : {0, 1}) {
          // A region is x1, y1, x2, y2.
          const Expr start = regions({i[0], 1 - k}) * options.scale;
          const Expr extent = regions({i[0], 3 - k}) * options.scale - start;
          const Expr share = (cast(i[2 + k] * options.samples + sample[k], type) + 0.5) /
                             cast(shape[2 + k] * options.samples, type);
          point.push_back(options.halfPixel ? start - 0.5 + extent * share
                                            : start + maximum(extent, 1.0) * share);
          isNear = isNear & (point[k] >= -1.0) & (point[k] <= cast(input.shape[2 + k], type));
        }
        return where(isNear,
                     sampler.sample({checkedIndex(images({i[0]}), input.shape[0]), i[1]}, point),
                     0.0);
      });
  const double count = static_cast<double>(options.samples) * options.samples;
  return input.builder->map(input.type, shape, [&](const Exprs& i) { return sums(i) / count; });
}

// Samples every tap into a channel of its own, which leaves a convolution with a filter of size 1.
Array deformedConv(const Array& input, const Array& weight, const Array& bias,
                   const Deformation& it, const WindowOptions& options, int64_t groups) {
  GraphBuilder& builder = *input.builder;
  const WindowOptions complete = withKernelOf(input, weight, options, groups);
  const auto slides = slidesOver(builder, part(input.shape, 2), complete);
  requireShape(weight, "weight", replaced(weight.shape, 1, input.shape[1] / groups));
  builder.require(
      boolean(it.groups > 0) & equal(input.shape[1] % std::max<int64_t>(it.groups, 1), 0),
      "{} offset groups do not divide the channels of {}", it.groups, toString(input.shape));
  const int rank = input.rank() - 2;
  const Expr taps = product(kernelsOf(slides));
  const auto withChannels = [&](const Expr& channels) {
    return join({input.shape[0], channels}, outputsOf(slides));
  };
  requireShape(it.offsets, "offset", withChannels(taps * it.groups * rank));
  if (it.mask) requireShape(it.mask, "mask", withChannels(taps * it.groups));

  const ElementType type = computeType(input.type);
  const Sampler sampler(input, type, Interpolation::Linear, PadMode::Constant, true);
  const Array columns =
      builder.map(input.type, withChannels(input.shape[1] * taps), [&](const Exprs& i) {
        const Expr channel = i[1] / taps,
                   slot = channel / (input.shape[1] / it.groups) * taps + i[1] % taps;
        const Exprs tap = unflatten(i[1] % taps, kernelsOf(slides));
        Exprs point;
        for (int k = 0; k < rank; ++k)
          point.push_back(cast(slides[k].source(i[2 + k], tap[k]), type) +
                          it.offsets(replaced(i, 1, slot * rank + k)));
        const Expr value = sampler.sample({i[0], channel}, point);
        return it.mask ? value * it.mask(replaced(i, 1, slot)) : value;
      });
  return conv(columns,
              reshape(weight, join({weight.shape[0], weight.shape[1] * taps}, Shape(rank, 1))),
              bias, {}, groups);
}

}  // namespace smalti::ops
