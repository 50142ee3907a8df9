#include "ops/library/common/reduction_axes.h"
#include "ops/library/common/scalar_functions.h"

namespace smalti::internal::inline ops {
namespace {

Array meanOf(const Array& input, const ReductionAxes& over, const GraphBuilder::MapBody& term) {
  const ElementType type = computeType(input.type);
  const Array sums = over.reduce(type, Combiner::Sum, term);
  return elementwise({sums}, [&](const Exprs& sum) { return sum[0] / over.count(type); });
}

struct Moments {
  Array mean, variance;
};

Moments momentsOf(const Array& input, const ReductionAxes& over) {
  const Array mean = meanOf(input, over, input);
  return {mean, meanOf(input, over, [&](const Exprs& i) {
            const Expr deviation = input(i) - mean(over.resultOf(i));
            return deviation * deviation;
          })};
}

Array inverseRoot(const Array& variance, double epsilon) {
  return elementwise({variance}, [&](const Exprs& x) { return 1.0 / sqrt(x[0] + epsilon); });
}

void checkPerChannel(const Array& input, const BatchNormParameters& it) {
  checkRank(input, "input", 1);
  const Shape channels{input.rank() > 1 ? input.shape[1] : 1};
  requireShape(it.scale, "scale", channels);
  requireShape(it.bias, "bias", channels);
  requireShape(it.mean, "mean", channels);
  requireShape(it.variance, "variance", channels);
}

}  // namespace

Array softmax(const Array& input, int64_t axis) {
  const ReductionAxes over(input, {axis});
  const ElementType wide = computeType(input.type);
  const Array peaks = over.reduce(wide, Combiner::Maximum, input);
  const Array powers = input.builder->map(
      wide, input.shape, [&](const Exprs& i) { return exp(input(i) - peaks(over.resultOf(i))); });
  const Array sums = over.reduce(wide, Combiner::Sum, powers);
  return input.builder->map(input.type, input.shape,
                            [&](const Exprs& i) { return powers(i) / sums(over.resultOf(i)); });
}

Array logSoftmax(const Array& input, int64_t axis) {
  const ReductionAxes over(input, {axis});
  const ElementType wide = computeType(input.type);
  const Array peaks = over.reduce(wide, Combiner::Maximum, input);
  const auto shifted = [&](const Exprs& i) { return input(i) - peaks(over.resultOf(i)); };
  const Array sums =
      over.reduce(wide, Combiner::Sum, [&](const Exprs& i) { return exp(shifted(i)); });
  return input.builder->map(input.type, input.shape, [&](const Exprs& i) {
    return shifted(i) - log(sums(over.resultOf(i)));
  });
}

Arrays layerNorm(const Array& input, const Array& scale, const Array& bias, int64_t axis,
                 double epsilon) {
  const Integers axes = axesFrom(checkedAxis(axis, input.rank()), input.rank());
  const ReductionAxes over(input, axes);
  requireBroadcast(scale, "scale", input.shape);
  if (bias) requireBroadcast(bias, "bias", input.shape);
  const Moments moments = momentsOf(input, over);
  const Array factor = inverseRoot(moments.variance, epsilon);
  const Array result = input.builder->map(input.type, input.shape, [&](const Exprs& i) {
    const Exprs row = over.resultOf(i);
    const Expr scaled = (input(i) - moments.mean(row)) * factor(row) * broadcastAt(scale, i);
    return bias ? scaled + broadcastAt(bias, i) : scaled;
  });
  return {result, unsqueeze(moments.mean, axes), unsqueeze(factor, axes)};
}

Array rmsNorm(const Array& input, const Array& scale, int64_t axis, double epsilon) {
  const ReductionAxes over(input, axesFrom(checkedAxis(axis, input.rank()), input.rank()));
  requireBroadcast(scale, "scale", input.shape);
  const Array factor = inverseRoot(
      meanOf(input, over, [&](const Exprs& i) { return input(i) * input(i); }), epsilon);
  return input.builder->map(scale.type, input.shape, [&](const Exprs& i) {
    return cast(input(i) * factor(over.resultOf(i)), computeType(scale.type)) *
           broadcastAt(scale, i);
  });
}

Array groupNorm(const Array& input, const Array& scale, const Array& bias, const Expr& groups,
                double epsilon) {
  checkRank(input, "input", 2);
  const Expr& channels = input.shape[1];
  requireShape(scale, "scale", {channels});
  requireShape(bias, "bias", {channels});
  if (channels == 0) return input;
  input.builder->require(groups > 0, "there are {} groups", toString(groups));
  input.builder->require(equal(channels % groups, 0), "{} groups do not divide the channels of {}",
                         toString(groups), toString(input.shape));
  const Expr members = channels / groups;
  const Array grouped =
      reshape(input, join({input.shape[0], groups, members}, part(input.shape, 2)));
  const Moments moments = momentsOf(grouped, ReductionAxes(grouped, axesFrom(2, grouped.rank())));
  const Array factor = inverseRoot(moments.variance, epsilon);
  const Array result = input.builder->map(input.type, grouped.shape, [&](const Exprs& i) {
    const Exprs group = part(i, 0, 2), channel{i[1] * members + i[2]};
    return (grouped(i) - moments.mean(group)) * factor(group) * scale(channel) + bias(channel);
  });
  return reshape(result, input.shape);
}

Array batchNorm(const Array& input, const BatchNormParameters& it) {
  checkPerChannel(input, it);
  const ElementType wide = computeType(input.type);
  const Array factor = input.builder->map(wide, it.scale.shape, [&](const Exprs& c) {
    return cast(it.scale(c), wide) / sqrt(cast(it.variance(c), wide) + it.epsilon);
  });
  return input.builder->map(input.type, input.shape, [&](const Exprs& i) {
    const Exprs c{input.rank() > 1 ? i[1] : 0};
    return (input(i) - cast(it.mean(c), wide)) * factor(c) + cast(it.bias(c), wide);
  });
}

Arrays trainingBatchNorm(const Array& input, const BatchNormParameters& it, double momentum) {
  checkRank(input, "input", 2);
  checkPerChannel(input, it);
  Integers axes = axesFrom(2, input.rank());
  axes.push_back(0);
  const Moments moments = momentsOf(input, ReductionAxes(input, axes));
  const auto blend = [&](const Exprs& x) {
    return x[0] * momentum + cast(x[1], x[0].type()) * (1 - momentum);
  };
  return {batchNorm(input, {it.scale, it.bias, moments.mean, moments.variance, it.epsilon}),
          elementwise({it.mean, moments.mean}, blend),
          elementwise({it.variance, moments.variance}, blend)};
}

Array meanVarianceNorm(const Array& input, const Integers& axes) {
  constexpr double epsilon = 1e-9;
  const ReductionAxes over(input, axes);
  // So small an epsilon hides no rounding of the mean, and equal elements would give 1 or -1.
  // Measured from the first of them, they are all exactly zero.
  const Array offsets =
      input.builder->map(computeType(input.type), input.shape, [&](const Exprs& i) {
        Exprs first = i;
        for (const int axis : checkedAxes(axes, input.rank())) first[axis] = 0;
        return input(i) - input(first);
      });
  const Moments moments = momentsOf(offsets, over);
  return input.builder->map(input.type, input.shape, [&](const Exprs& i) {
    const Exprs group = over.resultOf(i);
    return (offsets(i) - moments.mean(group)) / (sqrt(moments.variance(group)) + epsilon);
  });
}

Array lpNormalise(const Array& input, int64_t axis, int64_t order) {
  if (order != 1 && order != 2) invalidInput("p is {}, but must be 1 or 2", order);
  const ReductionAxes over(input, {axis});
  const Array sums = over.reduce(computeType(input.type), Combiner::Sum, [&](const Exprs& i) {
    return order == 1 ? abs(input(i)) : input(i) * input(i);
  });
  return input.builder->map(input.type, input.shape, [&](const Exprs& i) {
    const Expr sum = sums(over.resultOf(i));
    return where(equal(sum, 0.0), 0.0, input(i) / (order == 1 ? sum : sqrt(sum)));
  });
}

Array localResponseNorm(const Array& input, int64_t size, double alpha, double beta, double bias) {
  checkRank(input, "input", 2);
  if (size < 1) invalidInput("the size is {}", size);
  const Array sums = input.builder->reduce(computeType(input.type), input.shape, Combiner::Sum,
                                           {size}, [&](const Exprs& i, const Exprs& k) {
                                             const Expr channel = i[1] + k[0] - (size - 1) / 2;
                                             const Expr neighbour =
                                                 guardedWhere(within(channel, input.shape[1]),
                                                              input(replaced(i, 1, channel)),
                                                              integerConstant(input.type, 0));
                                             return neighbour * neighbour;
                                           });
  return elementwise({input, sums}, [&](const Exprs& x) {
    return x[0] / power(x[1] * (alpha / size) + bias, beta);
  });
}

}  // namespace smalti::internal::inline ops
