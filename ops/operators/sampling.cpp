// Sampling at coordinates that come from data.

#include "ops/operators/scalar_functions.h"
#include "ops/operators/support.h"

namespace smalti::ops {
namespace {

constexpr int spatialRankLimit = 3;

class GridSampler {
 public:
  GridSampler(const Array& input, ElementType type, Interpolation interpolation, PadMode padding,
              bool alignCorners)
      : input_(input),
        type_(type),
        interpolation_(interpolation),
        padding_(padding),
        margin_(alignCorners ? 0 : 0.5) {}

  /// Interpolates over the dimensions after `indices`. `point` has a coordinate in [-1, 1] for each
  /// spatial dimension.
  Expr sample(const Exprs& indices, const Exprs& point, const Expr& inside) const {
    if (indices.size() == input_.rank()) {
      return cast(guardedWhere(inside, input_(indices), integerConstant(input_.type, 0)), type_);
    }
    const Expr& size = input_.shape[indices.size()];
    const Expr last = cast(size - 1, type_);
    Expr x = (point[indices.size() - 2] + 1.0) * 0.5 * (last + 2 * margin_) - margin_;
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
  if (rank > spatialRankLimit)
    unsupported("the input has {} spatial dimensions, and the limit is {}", rank, spatialRankLimit);
  const Shape outputs = part(grid.shape, 1, rank + 1);
  requireShape(grid, "grid", join(join({input.shape[0]}, outputs), {rank}));
  input.builder->require(product(part(input.shape, 2)) > 0, "input {} has no pixels",
                         toString(input.shape));
  const ElementType type = isFloat(input.type) ? computeType(input.type) : ElementType::Float64;
  const GridSampler sampler(input, type, interpolation, padding, alignCorners);
  return input.builder->map(input.type, join(part(input.shape, 0, 2), outputs),
                            [&](const Exprs& i) {
                              Exprs point;  // The grid lists the innermost dimension first.
                              for (int k = rank; k-- > 0;)
                                point.push_back(cast(grid(join(without(i, 1), {k})), type));
                              return sampler.sample(part(i, 0, 2), point, boolean(true));
                            });
}

}  // namespace smalti::ops
