// Sampling at coordinates that come from data.

#include "ops/graph/routine_builder.h"
#include "ops/library/common/scalar_functions.h"
#include "ops/library/common/sliding_window.h"

namespace smalti::internal::inline ops {
namespace {

constexpr int spatialRankLimit = 3;

class Sampler {
 public:
  Sampler(const Array& input, ElementType type, Interpolation interpolation, PadMode padding,
          bool alignCorners, Combiner blend = Combiner::Sum)
      : input_(input),
        type_(type),
        interpolation_(interpolation),
        padding_(padding),
        blend_(blend),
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
    // The others pad whole positions, so that a tie is rounded before it is reflected.
    const bool padsFirst = interpolation_ == Interpolation::Linear;
    if (padsFirst) x = padded(x, last);
    const auto element = [&](const Expr& whole) {
      const Expr place = padsFirst ? whole : padded(whole, last);
      const Expr index =
          clamp(cast(cast(place, ElementType::Int32), ElementType::Index), 0, size - 1);
      const Expr exists =
          padding_ == PadMode::Constant ? (place >= 0.0) & (place <= last) : boolean(true);
      return sample(join(indices, {index}), point, inside & exists);
    };
    if (interpolation_ == Interpolation::Nearest) return element(apply(Op::RoundEven, {x}));
    const Expr below = apply(Op::Floor, {x}), phase = x - below;
    if (interpolation_ == Interpolation::Linear)
      return combine(blend_, element(below) * (1.0 - phase), element(below + 1.0) * phase);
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
  Combiner blend_;  ///< Of the weighted neighbours in linear interpolation
  double margin_;   ///< From the centre of an outermost pixel to the coordinate -1 or 1
};

Shape pooledShape(const Array& input, const Array& regions, const RegionOptions& options) {
  if (std::min(options.height, options.width) < 0 ||
      std::max(options.height, options.width) > INT32_MAX)
    invalidInput("a region cannot have {} by {} bins", options.height, options.width);
  return {regions.shape[0], input.shape[1], options.height, options.width};
}

/// The samples in each bin of a region: a number of rows and of columns.
struct SampleGrid {
  std::function<Exprs(const Expr& region)> counts;  ///< Floats that depend on data
  Shape limits;                                     ///< Larger counts are cut to these
};

/// A reduction over [region, channel, row, column], whose work follows each region's size. `term`
/// gets the sample's row and column as floats.
Array reduceOverBins(GraphBuilder& builder, ElementType type, const Shape& shape, Combiner combiner,
                     const SampleGrid& grid, const GraphBuilder::ReduceBody& term) {
  using enum ElementType;
  if (product(shape) == 0) return builder.map(type, shape, {});
  const Expr most = product(grid.limits);
  requireCountable(builder, most);
  RoutineBuilder r(type, part(shape, 0, 2));
  Exprs counts = grid.counts(r.task(0));
  for (int k : {0, 1}) counts[k] = cast(clamp(counts[k], 0.0, cast(grid.limits[k], type)), Int32);
  const Expr columns = maximum(counts[1], 1);
  r.phase(shape[2] * shape[3], [&](const Expr& bin) {
    const Exprs indices = join(r.tasks(), unflatten(bin, part(shape, 2)));
    const auto termAt = [&](const Expr& position) {
      const Expr sample = cast(position, Int32);
      return term(indices, {cast(sample / columns, type), cast(sample % columns, type)});
    };
    r.write(r.result()[flatten(indices, shape)],
            r.total(combiner, {checkedIndex(counts[0] * counts[1], most + 1), most}, termAt));
  });
  return builder.add(type, shape, r.finish());
}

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
  if (options.samples < 0) invalidInput("sampling_ratio is {}", options.samples);
  GraphBuilder& builder = *input.builder;
  const ElementType type = computeType(input.type);
  const Combiner combiner = options.takesMaximum ? Combiner::Maximum : Combiner::Sum;
  const Sampler sampler(input, type, Interpolation::Linear, PadMode::Edge, true, combiner);
  const Shape shape = pooledShape(input, regions, options);

  // A region is x1, y1, x2, y2; k is 0 for rows and 1 for columns.
  const auto edge = [&](const Expr& region, int position) {
    return regions({region, position}) * options.scale - (options.halfPixel ? 0.5 : 0.0);
  };
  const auto binSize = [&](const Expr& region, int k) {
    const Expr extent = edge(region, 3 - k) - edge(region, 1 - k);
    return (options.halfPixel ? extent : maximum(extent, 1.0)) / cast(shape[2 + k], type);
  };
  const auto samples = [&](const Expr& region, int k) {
    return options.samples > 0 ? cast(options.samples, type)
                               : maximum(apply(Op::Ceil, {binSize(region, k)}), 0.0);
  };
  // A bin may be far larger than the image. These many samples span the image and more, and any
  // others are zero.
  const Shape limits{input.shape[2] * 2 + 8, input.shape[3] * 2 + 8};
  const auto term = [&](const Exprs& i, const Exprs& sample) {
    Exprs point;
    Expr isNear = boolean(true);
    for (int k : {0, 1}) {
      const Expr size = binSize(i[0], k), count = samples(i[0], k), step = size / count;
      const Expr start = edge(i[0], 1 - k) + cast(i[2 + k], type) * size;
      Expr place = cast(sample[k], type);
      if (options.samples == 0) {
        const Expr before = apply(Op::Floor, {(-1.0 - start) / step}) - 1.0;
        place = place + maximum(minimum(before, count - cast(limits[k], type)), 0.0);
      }
      point.push_back(start + (place + 0.5) * step);
      isNear = isNear & (point[k] >= -1.0) & (point[k] <= cast(input.shape[2 + k], type));
    }
    const Expr image = checkedIndex(images({i[0]}), input.shape[0]);
    return where(isNear, sampler.sample({image, i[1]}, point), 0.0);
  };
  const auto counts = [&](const Expr& region) {
    return Exprs{samples(region, 0), samples(region, 1)};
  };
  const Array totals =
      options.samples > 0
          ? builder.reduce(type, shape, combiner, {options.samples, options.samples}, term)
          : reduceOverBins(builder, type, shape, combiner, {counts, limits}, term);
  return builder.map(input.type, shape, [&](const Exprs& i) {
    const Expr count = samples(i[0], 0) * samples(i[0], 1);
    return where(count > 0.0, options.takesMaximum ? totals(i) : totals(i) / count, 0.0);
  });
}

Array maxRegionPool(const Array& input, const Array& regions, const RegionOptions& options) {
  checkRank(input, "input", 4, 4);
  checkRank(regions, "rois", 2, 2);
  requireShape(regions, "rois", {regions.shape[0], 5});
  GraphBuilder& builder = *input.builder;
  const ElementType type = computeType(input.type);
  const Sampler sampler(input, type, Interpolation::Nearest, PadMode::Edge, true);
  const Shape shape = pooledShape(input, regions, options);

  // A region is its image, x1, y1, x2, y2; k is 0 for rows and 1 for columns.
  const auto pixel = [&](const Expr& region, int position) {
    const Expr x = regions({region, position}) * options.scale;
    return sign(x) * apply(Op::Floor, {abs(x) + 0.5});
  };
  const auto binSize = [&](const Expr& region, int k) {
    return maximum(pixel(region, 4 - k) - pixel(region, 2 - k) + 1.0, 1.0) /
           cast(shape[2 + k], type);
  };
  const auto border = [&](const Exprs& i, int k, bool isEnd) {
    const Expr offset = cast(i[2 + k] + (isEnd ? 1 : 0), type) * binSize(i[0], k);
    return clamp(apply(isEnd ? Op::Ceil : Op::Floor, {offset}) + pixel(i[0], 2 - k), 0.0,
                 cast(input.shape[2 + k], type));
  };
  const auto counts = [&](const Expr& region) {
    return Exprs{binSize(region, 0) + 3.0, binSize(region, 1) + 3.0};
  };
  // Samples past the end of a bin repeat its last pixel.
  const auto term = [&](const Exprs& i, const Exprs& sample) {
    Exprs point;
    for (int k : {0, 1})
      point.push_back(minimum(border(i, k, false) + sample[k], border(i, k, true) - 1.0));
    const Expr image = checkedIndex(cast(regions({i[0], 0}), ElementType::Int32), input.shape[0]);
    return sampler.sample({image, i[1]}, point);
  };
  const Array maxima =
      reduceOverBins(builder, type, shape, Combiner::Maximum, {counts, part(input.shape, 2)}, term);
  return builder.map(input.type, shape, [&](const Exprs& i) {
    const auto hasPixels = [&](int k) { return border(i, k, false) < border(i, k, true); };
    return where(hasPixels(0) & hasPixels(1), maxima(i), 0.0);
  });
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

}  // namespace smalti::internal::inline ops
