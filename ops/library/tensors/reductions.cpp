#include "ops/library/common/reduction_axes.h"
#include "ops/library/common/scalar_functions.h"

namespace smalti::internal::inline ops {

Array reduce(const Array& input, Reduction reduction, const Integers& axes, bool keepDimensions) {
  using Function = std::function<Expr(const Expr&)>;
  const ReductionAxes over(input, axes, keepDimensions);
  const ElementType wide = computeType(input.type);
  const ElementType real = isFloat(wide) ? wide : ElementType::Float64;
  const Function same = [](const Expr& x) { return x; },
                 square = [](const Expr& x) { return x * x; };
  const auto combined = [&](ElementType type, Combiner combiner, const Function& term) {
    return over.reduce(type, combiner,
                       [&](const Exprs& i) { return term(cast(input(i), computeType(type))); });
  };
  const auto finished = [&](const Array& sums, const Function& finish) {
    return input.builder->map(input.type, sums.shape,
                              [&](const Exprs& i) { return finish(sums(i)); });
  };
  switch (reduction) {
    case Reduction::Sum: return combined(input.type, Combiner::Sum, same);
    case Reduction::Product: return combined(input.type, Combiner::Product, same);
    case Reduction::Minimum: return combined(input.type, Combiner::Minimum, same);
    case Reduction::Maximum: return combined(input.type, Combiner::Maximum, same);
    case Reduction::L1: return combined(input.type, Combiner::Sum, abs);
    case Reduction::SumSquare: return combined(input.type, Combiner::Sum, square);
    case Reduction::L2: return finished(combined(real, Combiner::Sum, square), sqrt);
    case Reduction::LogSum: return finished(combined(real, Combiner::Sum, same), log);
    case Reduction::Mean:
      return finished(combined(wide, Combiner::Sum, same),
                      [&](const Expr& sum) { return sum / over.count(wide); });
    case Reduction::LogSumExp: break;
  }
  const Array peaks = combined(real, Combiner::Maximum, same);
  const auto shift = [&](const Exprs& i) {
    return where(isInfinite(peaks(i), true, true), 0.0, peaks(i));
  };
  const Array sums = over.reduce(real, Combiner::Sum, [&](const Exprs& i) {
    return exp(cast(input(i), real) - shift(over.resultOf(i)));
  });
  return input.builder->map(input.type, sums.shape,
                            [&](const Exprs& i) { return log(sums(i)) + shift(i); });
}

Array argExtreme(const Array& input, Combiner combiner, int64_t axis, bool keepDimension,
                 bool last) {
  const int position = checkedAxis(axis, input.rank());
  input.builder->require(input.shape[position] > 0, "axis {} of {} is empty", position,
                         toString(input.shape));
  const ReductionAxes over(input, {axis}, keepDimension);
  // Rounded as stored, so that the comparison holds whether or not the input is fused in.
  const auto element = [&](const Exprs& i) { return cast(input(i), input.type); };
  const Array extremes = over.reduce(computeType(input.type), combiner, element);
  return over.reduce(
      ElementType::Int64, last ? Combiner::Maximum : Combiner::Minimum, [&](const Exprs& i) {
        const Expr extreme = extremes(over.resultOf(i));
        // As in NumPy, a NaN wins.
        const Expr wins = isFloat(input.type) ? equal(element(i), extreme) | isNaN(element(i))
                                              : equal(element(i), extreme);
        const Expr otherwise = last ? 0 : input.shape[position] - 1;
        return cast(where(wins, i[position], otherwise), ElementType::Int64);
      });
}

Array hardmax(const Array& input, int64_t axis) {
  const int position = checkedAxis(axis, input.rank());
  if (input.shape[position] == 0) return input;
  const Array winners = argExtreme(input, Combiner::Maximum, axis, false, false);
  return input.builder->map(input.type, input.shape, [&](const Exprs& i) {
    return equal(winners(without(i, position)), cast(i[position], ElementType::Int64));
  });
}

}  // namespace smalti::internal::inline ops
