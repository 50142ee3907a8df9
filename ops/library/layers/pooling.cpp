#include "ops/library/common/scalar_functions.h"
#include "ops/library/common/sliding_window.h"

namespace smalti::internal::inline ops {
namespace {

class Pool {
 public:
  Pool(const Array& input, const WindowOptions& options) : input_(input) {
    checkRank(input, "input", 3);
    if (options.kernel.empty()) invalidInput("kernel_shape is empty");
    slides_ = slidesOver(*input.builder, part(input.shape, 2), options, true);
  }

  /// Combines `term(result's indices, input's indices)` over each window's taps inside the input.
  Array reduce(ElementType type, Combiner combiner, const GraphBuilder::ReduceBody& term) const {
    const Shape shape = join(part(input_.shape, 0, 2), outputsOf(slides_));
    return input_.builder->reduce(
        type, shape, combiner, kernelsOf(slides_), [&](const Exprs& i, const Exprs& taps) {
          Exprs source = part(i, 0, 2);
          Expr inside = boolean(true);
          for (size_t k = 0; k < slides_.size(); ++k) {
            source.push_back(slides_[k].source(i[2 + k], taps[k]));
            inside = inside & within(source.back(), slides_[k].input);
          }
          return guardedWhere(inside, term(i, source), identityOf(combiner, type));
        });
  }

  /// How many taps of the window for the result's `indices` lie in the input, or in its padding
  /// too.
  Expr taps(const Exprs& indices, bool countPadding) const {
    Expr count = 1;
    for (size_t k = 0; k < slides_.size(); ++k) {
      const Slide& slide = slides_[k];
      const auto tapsBelow = [&](const Expr& limit) {
        const Expr distance = limit - slide.source(indices[2 + k], 0);
        return isTrue(distance >= slide.span())
                   ? slide.kernel
                   : clamp(ceilDivide(distance, slide.dilation), 0, slide.kernel);
      };
      count = count * (countPadding ? tapsBelow(slide.input + slide.after)
                                    : tapsBelow(slide.input) - tapsBelow(0));
    }
    return count;
  }

 private:
  const Array& input_;
  std::vector<Slide> slides_;
};

}  // namespace

Arrays maxPool(const Array& input, const WindowOptions& options, bool columnMajorOffsets) {
  const Pool pool(input, options);
  const Array maxima =
      pool.reduce(input.type, Combiner::Maximum,
                  [&](const Exprs&, const Exprs& source) { return input(source); });
  const Array firsts =
      pool.reduce(ElementType::Int64, Combiner::Minimum, [&](const Exprs& i, const Exprs& source) {
        const Expr element = cast(input(source), input.type);
        const Expr wins = equal(element, cast(maxima(i), input.type)) | isNaN(element);
        return where(wins, cast(flatten(source, input.shape), ElementType::Int64),
                     identityOf(Combiner::Minimum, ElementType::Int64));
      });
  if (!columnMajorOffsets) return {maxima, firsts};
  return {maxima, elementwise({firsts}, [&](const Exprs& offset) {
            Exprs indices = unflatten(cast(offset[0], ElementType::Index), input.shape);
            Shape shape = input.shape;
            std::reverse(indices.begin() + 2, indices.end());
            std::reverse(shape.begin() + 2, shape.end());
            return cast(flatten(indices, shape), ElementType::Int64);
          })};
}

Array averagePool(const Array& input, const WindowOptions& options, bool countPadding) {
  const Pool pool(input, options);
  const Array sums = pool.reduce(computeType(input.type), Combiner::Sum,
                                 [&](const Exprs&, const Exprs& source) { return input(source); });
  return input.builder->map(input.type, sums.shape, [&](const Exprs& i) {
    return sums(i) / cast(pool.taps(i, countPadding), sums.type);
  });
}

Array lpPool(const Array& input, const WindowOptions& options, int64_t order) {
  if (order < 1) invalidInput("p is {}", order);
  const Array sums =
      Pool(input, options)
          .reduce(computeType(input.type), Combiner::Sum, [&](const Exprs&, const Exprs& source) {
            return power(abs(input(source)), order);
          });
  return input.builder->map(input.type, sums.shape, [&](const Exprs& i) {
    return order == 2 ? sqrt(sums(i)) : power(sums(i), 1.0 / order);
  });
}

Array columnsToImage(const Array& input, const Shape& image, const WindowOptions& options) {
  checkRank(input, "input", 3, 3);
  const std::vector<Slide> slides = slidesOver(*input.builder, image, options);
  const Shape kernel = kernelsOf(slides), windows = outputsOf(slides);
  const Expr channels = input.shape[1] / product(kernel);
  requireShape(input, "input", {input.shape[0], channels * product(kernel), product(windows)});
  return input.builder->reduce(
      input.type, join({input.shape[0], channels}, image), Combiner::Sum, kernel,
      [&](const Exprs& i, const Exprs& taps) {
        Exprs window;
        Expr exists = boolean(true);
        for (size_t k = 0; k < slides.size(); ++k) {
          const Expr start = i[2 + k] - slides[k].source(0, taps[k]);
          window.push_back(start / slides[k].stride);
          exists = exists & equal(start % slides[k].stride, 0) & within(window.back(), windows[k]);
        }
        const Expr element =
            input({i[0], i[1] * product(kernel) + flatten(taps, kernel), flatten(window, windows)});
        return guardedWhere(exists, element, integerConstant(input.type, 0));
      });
}

}  // namespace smalti::internal::inline ops
