#include "codegen/templates/product.h"

#include "codegen/gpu/distribution.h"
#include "ops/error.h"
#include "ops/expr_walk.h"

namespace smalti::codegen {
namespace {

/// The matrix unit gives a thread two neighbouring columns in every eight. With the weights'
/// columns shuffled like this in each 32, those are eight neighbours: one 16-byte store.
constexpr int64_t interleavedColumns = 32;
Expr interleaved(const Expr& column) {
  return column / 32 * 32 + column / 2 % 4 * 8 + column / 8 % 4 * 2 + column % 2;
}

/// Up to this many results for each thread, what the epilogue reads is fetched before the product.
constexpr int64_t mostKeptResults = 32;

Operand leftOf(const Product& product) {
  return {product.left, product.batch, product.rows, product.depth};
}

Operand rightOf(const Product& product) {
  return {product.right, product.batch, product.columns, product.depth};
}

bool hasWeights(const Kernel& kernel, const Product& product) {
  const auto fixed = [](const Exprs& axes) { return ops::product(extentsOf(axes)).integer(); };
  return isPackable(kernel, product.right) && fixed(product.columns) && fixed(product.depth) &&
         fixed(product.taps) && fixed(product.batch);
}

/// The load to stream when the left operand is a cheap function of it.
Expr mainLoadOf(const Kernel& kernel, const Product& product) {
  if (!product.taps.empty()) return {};
  for (const Expr& read : collect(product.left, Op::Load)) {
    if (isCopyable(kernel, {read, product.batch, product.rows, product.depth})) return read;
  }
  return {};
}

Feed feedOf(const Kernel& kernel, const Product& product) {
  const bool plain = product.taps.empty();
  const bool rightCopied =
      hasWeights(kernel, product) || (plain && (isCopyable(kernel, rightOf(product)) ||
                                                isCopyable(kernel, rightOf(product).transposed())));
  if (!rightCopied) return Feed::Computed;
  if (product.image || (plain && isCopyable(kernel, leftOf(product)))) return Feed::Copied;
  return mainLoadOf(kernel, product).defined() ? Feed::Scaled : Feed::Computed;
}

class ProductWriter {
 public:
  ProductWriter(const Problem& problem, const Product& product, const Tiling& tiling)
      : problem_(problem),
        kernel_(problem.kernel),
        product_(product),
        tiling_(tiling),
        stepDepth_(stepDepthOf(problem, product)),
        chunks_(ceilDivide(count(product.depth), stepDepth_)),
        shuffled_(hasWeights(kernel_, product) &&
                  usesMatrixUnit(problem.target, kernel_.operandType)),
        b_(kernel_, name(),
           {tiling.warps, tiling.teams, tiling.split * tiling.stack, tiling.persistent}) {}

  Program write() {
    const Exprs task = b_.tasks({count(product_.batch),
                                 ceilDivide(count(product_.rows), tiling_.rows * tiling_.stack),
                                 ceilDivide(places(), tiling_.columns)});
    const Expr part = tiling_.split > 1 ? b_.rank() : 0;
    matrix_ = task[0];
    firstRow_ = (task[1] * tiling_.stack + (tiling_.stack > 1 ? b_.rank() : 0)) * tiling_.rows;
    firstColumn_ = task[2] * tiling_.columns;
    step_ = b_.newAxis(count(product_.taps) * chunks_ / tiling_.split);
    position_ = part * step_.extent() + step_;

    const auto [i, j] = b_.arange(tiling_.rows, tiling_.columns);
    const Expr k = b_.arange(stepDepth_);
    const Expr main = product_.image ? Expr() : mainLoadOf(kernel_, product_);
    const bool scaled = main.defined() && main != product_.left;
    const Expr left = streamLeft(main, i, k);
    const Expr right = streamRight(j, k);

    Point first = batch().at(product_.columns, columnAt(firstColumn_ + j));
    first.valid = first.valid & equal(part, 0);
    const Expr sums = b_.tile({i, j}, first.orZero(product_.bias));

    const int64_t width = tiling_.columns / tiling_.split;
    const Expr share = tiling_.split > 1 ? b_.tile({i, b_.arange(width)}, sums.type()) : sums;
    Point result =
        batch()
            .at(product_.rows, firstRow_ + i)
            .at(product_.columns, columnAt(firstColumn_ + part * width + share.operand(1)));
    if (tiling_.rows * width <= mostKeptResults * tiling_.warps * problem_.target.warpThreads) {
      Exprs values;
      for (const Output& output : product_.outputs) values.push_back(output.value);
      result = keepLoads(b_, kernel_, values, result);
    }

    // Each step's product runs while the next step's tiles are awaited.
    const int pending = scaled ? 0 : 1;
    const auto release = [&] {
      b_.release(left);
      b_.release(right);
    };
    b_.inTurn([&] {
      b_.loop(step_.extent(), [&](const Expr& step) {
        b_.advance(right);
        b_.advance(left);
        const Point point =
            depthAt(substitute(position_, {step_}, {step}), k).at(product_.rows, firstRow_ + i);
        b_.dot(sums, scaled ? point.with(main, left).orZero(product_.left) : left, right, k,
               boolean(true));
        b_.waitForDots(pending);
        b_.when(step >= pending, release);
      });
    });
    b_.waitForDots();
    b_.when((step_.extent() > 0) & boolean(pending > 0), release);

    if (tiling_.split > 1) b_.sumAcrossCluster(share, sums);
    result = result.with(kernel_.result, share);
    for (const Output& output : product_.outputs) storeOutput(b_, output, result);
    return b_.finish(problem_.sizes);
  }

 private:
  static Expr count(const Exprs& axes) { return ops::product(extentsOf(axes)); }

  std::string name() const {
    const auto option = [](const char* word, int value) {
      return value > 1 ? fmt::format("_{}{}", word, value) : "";
    };
    return fmt::format("{}_{}x{}x{}_w{}_s{}{}{}{}{}", product_.taps.empty() ? "matmul" : "conv",
                       tiling_.rows, tiling_.columns, stepDepth_, tiling_.warps, tiling_.stages,
                       option("teams", tiling_.teams), option("split", tiling_.split),
                       option("stack", tiling_.stack), tiling_.persistent ? "_persistent" : "");
  }

  Point batch() const { return Point().within(product_.batch, matrix_); }
  Point tapAt(const Expr& position) const {
    return batch().within(product_.taps, position / chunks_);
  }
  Expr firstDepthAt(const Expr& position) const { return position % chunks_ * stepDepth_; }
  Point depthAt(const Expr& position, const Expr& k) const {
    return tapAt(position).at(product_.depth, firstDepthAt(position) + k);
  }
  /// The columns as the matrix unit sees them, padding included.
  Expr places() const {
    const int64_t group = shuffled_ ? interleavedColumns : 1;
    return ceilDivide(count(product_.columns), group) * group;
  }
  Expr columnAt(const Expr& place) const { return shuffled_ ? interleaved(place) : place; }

  Expr streamOperand(const Operand& operand, const Expr& firstRow, const Expr& firstColumn,
                     const Expr& rows, const Expr& columns) {
    return streamTiles(b_, kernel_, operand, {tapAt(position_), firstRow, firstColumn}, rows,
                       columns, step_, tiling_.stages);
  }

  Expr streamLeft(const Expr& main, const Expr& i, const Expr& k) {
    if (!product_.image) {
      Operand operand = leftOf(product_);
      if (main.defined()) operand.element = main;
      return streamOperand(operand, firstRow_, firstDepthAt(position_), i, k);
    }
    const Patches patches{*product_.image, product_.windows, firstRow_,
                          unflatten(position_ / chunks_, extentsOf(product_.taps)),
                          matrix_ * count(product_.depth) + firstDepthAt(position_)};
    return b_.stream(kernel_.operandType, i, k, step_, tiling_.stages, patches);
  }

  Expr streamRight(const Expr& j, const Expr& k) {
    if (hasWeights(kernel_, product_)) return streamWeights(j, k);
    const Operand operand = rightOf(product_);
    if (!isCopyable(kernel_, operand) && isCopyable(kernel_, operand.transposed())) {
      return streamOperand(operand.transposed(), firstDepthAt(position_), firstColumn_, k, j);
    }
    return streamOperand(operand, firstColumn_, firstDepthAt(position_), j, k);
  }

  /// Weights are packed as [matrix][step][column][depth], so that every tile is one run of memory.
  Expr streamWeights(const Expr& j, const Expr& k) {
    const Expr steps = count(product_.taps) * chunks_;
    const Expr columns = places();
    const Exprs axes = {b_.newAxis(count(product_.batch)), b_.newAxis(steps), b_.newAxis(columns),
                        b_.newAxis(stepDepth_)};
    const Point point = Point()
                            .within(product_.batch, axes[0])
                            .within(product_.taps, axes[1] / chunks_)
                            .at(product_.columns, columnAt(axes[2]))
                            .at(product_.depth, firstDepthAt(axes[1]) + axes[3]);
    const View view{b_.pack(kernel_.operandType, axes, point.orZero(product_.right)),
                    0,
                    {count(product_.batch) * steps, columns, stepDepth_},
                    {columns * stepDepth_, stepDepth_, 1}};
    return b_.stream(kernel_.operandType, j, k, step_, tiling_.stages,
                     Box{view, {matrix_ * steps + position_, firstColumn_, 0}, 1});
  }

  const Problem& problem_;
  const Kernel& kernel_;
  const Product& product_;
  const Tiling& tiling_;
  int64_t stepDepth_;
  Expr chunks_;  ///< The steps of one tap
  bool shuffled_;
  Builder b_;
  Expr matrix_, firstRow_, firstColumn_;
  Expr step_;      ///< Of this block
  Expr position_;  ///< The same among all the product's steps
};

}  // namespace

Candidates productCandidates(const Problem& problem, const Product& product) {
  Candidates found;
  for (const Tiling& tiling : tilingsOf(problem, product, feedOf(problem.kernel, product))) {
    found.push_back([=] { return ProductWriter(problem, product, tiling).write(); });
  }
  return found;
}

Candidates matmulCandidates(const Problem& problem) {
  return productCandidates(problem,
                           {std::get<Contract>(problem.kernel.anchor), {}, problem.kernel.outputs});
}

}  // namespace smalti::codegen
