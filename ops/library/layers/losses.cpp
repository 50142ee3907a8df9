#include "ops/library/common/reduction_axes.h"

namespace smalti::internal::inline ops {

Array negativeLogLikelihood(const Array& logProbabilities, const Array& targets,
                            const LossOptions& options) {
  GraphBuilder& builder = *targets.builder;
  checkRank(logProbabilities, "input", 2);
  const Expr& classes = logProbabilities.shape[1];
  requireShape(targets, "target", without(logProbabilities.shape, 1));
  if (options.weights) requireShape(options.weights, "weight", {classes});
  builder.require((classes > 0) | equal(product(targets.shape), 0), "input {} has no classes",
                  toString(logProbabilities.shape));

  const ElementType wide = computeType(logProbabilities.type);
  // `term` of the class of the target at `i`, times that class's weight.
  const auto weighted = [&](const Exprs& i, const std::function<Expr(const Expr&)>& term) {
    const Expr target = cast(targets(i), ElementType::Int64), index = checkedIndex(target, classes);
    const Expr counts = options.ignoredClass
                            ? !equal(target, integerConstant(target.type(), *options.ignoredClass))
                            : boolean(true);
    const Expr weight = options.weights ? options.weights({index}) : realConstant(wide, 1);
    return guardedWhere(counts, term(index) * weight, realConstant(wide, 0));
  };
  const auto loss = [&](const Exprs& i) {
    return weighted(i, [&](const Expr& index) { return -logProbabilities(inserted(i, 1, index)); });
  };
  if (!options.reduction) return builder.map(logProbabilities.type, targets.shape, loss);

  const ReductionAxes over(targets, axesFrom(0, targets.rank()));
  const Array sum = over.reduce(wide, Combiner::Sum, loss);
  if (options.reduction == Reduction::Sum) return convert(sum, logProbabilities.type);
  const Array total = over.reduce(wide, Combiner::Sum, [&](const Exprs& i) {
    return weighted(i, [&](const Expr&) { return realConstant(wide, 1); });
  });
  return builder.map(logProbabilities.type, {}, [&](const Exprs& i) { return sum(i) / total(i); });
}

}  // namespace smalti::internal::inline ops
