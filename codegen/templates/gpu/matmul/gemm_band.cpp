#include <algorithm>
#include <bit>

#include "codegen/backends/gpu/distribution.h"
#include "codegen/templates/gpu/matmul/gemm.h"
#include "ops/expr/expr_walk.h"

namespace smalti::codegen {
namespace {

/// A row of the matrix unit's results lies in this many neighbouring threads.
constexpr int64_t threadsInRow = 4;

Operand leftOf(const Product& product, const Expr& element) {
  return {element, product.batch, product.rows, product.depth};
}

Operand rightOf(const Product& product) {
  return {product.right, product.batch, product.columns, product.depth};
}

bool hasWeights(const Kernel& kernel, const Product& product) {
  const auto fixed = [](const Exprs& axes) { return countOf(axes).integer(); };
  return isPackable(kernel, product.right) && fixed(product.columns) && fixed(product.depth) &&
         fixed(product.taps) && fixed(product.batch);
}

ElementType weightTypeOf(const Kernel& kernel, const Product& product) {
  return bytesOf(kernel.operandType) == 1 ? product.right.type() : kernel.operandType;
}

bool isShuffled(const Problem& problem, const Product& product) {
  const ElementType type = problem.kernel.operandType;
  const MatrixInstruction* instruction = matrixInstructionOf(problem.target, type);
  return hasWeights(problem.kernel, product) &&
         (instruction ? instruction->columnRun() == 2 : usesWarpgroups(problem.target, type));
}

/// Multiply-adds take their weights by depth, so that a thread's columns are neighbours.
bool isPackedByDepth(const Problem& problem, const Product& product) {
  return hasWeights(problem.kernel, product) &&
         !usesMatrixUnit(problem.target, problem.kernel.operandType);
}

/// The left operand if it is a load that can be copied, else such a load inside it.
Expr copiedLoadOf(const Kernel& kernel, const Product& product) {
  if (!product.taps.empty()) return {};
  for (const Expr& read : collect(product.left, Op::Load)) {
    if (isCopyable(kernel, leftOf(product, read))) return read;
  }
  return {};
}

}  // namespace

Expr interleaved(const Expr& place) {
  return place / 32 * 32 + place / 2 % 4 * 8 + place / 8 % 4 * 2 + place % 2;
}

Feed feedOf(const Kernel& kernel, const Product& product) {
  const Operand right = rightOf(product);
  const bool rightCopied = hasWeights(kernel, product) ||
                           (product.taps.empty() &&
                            (isCopyable(kernel, right) || isCopyable(kernel, right.transposed())));
  const Expr copied = copiedLoadOf(kernel, product);
  if (!rightCopied || !(product.image || copied.defined())) return Feed::Computed;
  return product.image || copied == product.left ? Feed::Copied : Feed::Scaled;
}

bool isCopiedAlongDepth(const Kernel& kernel, const Product& product) {
  return feedOf(kernel, product) == Feed::Copied &&
         (hasWeights(kernel, product) || isCopyable(kernel, rightOf(product)));
}

int64_t stepDepthOf(const Problem& problem, const Product& product) {
  const int bytes = bytesOf(problem.kernel.operandType);
  const int64_t depth = countOf(product.depth).integer().value_or(128);
  if (!usesMatrixUnit(problem.target, problem.kernel.operandType)) {
    // Each tap of a filter over an image's few channels would be mostly padding.
    return product.taps.empty() ? 16 : std::clamp<int64_t>(std::bit_ceil<uint64_t>(depth), 4, 16);
  }
  // A step costs the copy engine the same however shallow it is, so padding is cheap.
  return std::min<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>({depth, 16, 32 / bytes})),
                           128 / bytes);
}

bool promotesSums(const Problem& problem, const Product& product) {
  const Kernel& kernel = problem.kernel;
  return bytesOf(kernel.operandType) == 1 && isFloat(kernel.result.type()) &&
         !isTrue(ProductBand::stepsOf(problem, product) <= 1);
}

Expr streamableEpilogueLoad(const Kernel& kernel, const Product& product, const Exprs& values) {
  Expr found;
  forEachNode(values, [&](const Expr& node) {
    if (node.op() == Op::Load && containsAny(node, product.rows) &&
        isCopyable(kernel, {node, product.batch, product.rows, product.columns})) {
      found = node;
    }
  });
  return found;
}

Exprs valuesOf(const std::vector<Output>& outputs) {
  Exprs values;
  for (const Output& output : outputs) values.push_back(output.value);
  return values;
}

ProductBand::ProductBand(Builder& b, const Problem& problem, const Product& product, Expr matrix,
                         Expr firstRow, Expr i)
    : b_(b),
      problem_(problem),
      kernel_(problem.kernel),
      product_(product),
      matrix_(std::move(matrix)),
      firstRow_(std::move(firstRow)),
      i_(std::move(i)),
      k_(b.arange(stepDepthOf(problem, product))),
      chunks_(ceilDivide(countOf(product.depth), k_.extent())),
      copiedLoad_(copiedLoadOf(kernel_, product)) {}

Expr ProductBand::placesOf(const Problem& problem, const Product& product) {
  const int64_t group = isShuffled(problem, product) ? interleavedColumns
                        : isPackedByDepth(problem, product)
                            ? bufferAlignment / bytesOf(problem.kernel.operandType)
                            : 1;
  return ceilDivide(countOf(product.columns), group) * group;
}

Expr ProductBand::stepsOf(const Problem& problem, const Product& product) {
  return countOf(product.taps) * ceilDivide(countOf(product.depth), stepDepthOf(problem, product));
}

Expr ProductBand::columnAt(const Expr& place) const {
  return isShuffled(problem_, product_) ? interleaved(place) : place;
}

Point ProductBand::atColumn(const Expr& place) const {
  return Point().within(product_.batch, matrix_).at(product_.columns, columnAt(place));
}

Point ProductBand::atResult(const Expr& place) const {
  return atColumn(place).at(product_.rows, firstRow_ + i_);
}

Point ProductBand::tapAt(const Expr& position) const {
  return Point().within(product_.batch, matrix_).within(product_.taps, position / chunks_);
}

Expr ProductBand::firstDepthAt(const Expr& position) const {
  return position % chunks_ * k_.extent();
}

/// As [matrix and step][place][depth], so that every tile is one run of memory, unless by depth.
View ProductBand::packWeights() {
  const Expr steps = stepsOf(problem_, product_);
  const Expr places = placesOf(problem_, product_);
  const Expr& depth = k_.extent();
  Exprs axes = {b_.newAxis(countOf(product_.batch)), b_.newAxis(steps), b_.newAxis(places),
                b_.newAxis(depth)};
  const Point point = Point()
                          .within(product_.batch, axes[0])
                          .within(product_.taps, axes[1] / chunks_)
                          .at(product_.columns, columnAt(axes[2]))
                          .at(product_.depth, firstDepthAt(axes[1]) + axes[3]);
  if (isPackedByDepth(problem_, product_)) std::swap(axes[2], axes[3]);
  const Expr &rows = axes[2].extent(), &columns = axes[3].extent();
  return {b_.pack(weightTypeOf(kernel_, product_), axes, point.orZero(product_.right)),
          0,
          {countOf(product_.batch) * steps, rows, columns},
          {rows * columns, columns, 1}};
}

void ProductBand::streamOperands(const Expr& step, const Expr& position, const Expr& firstPlace,
                                 const Expr& j, int stages) {
  const Expr firstDepth = firstDepthAt(position);
  const auto stream = [&](const Operand& operand, const Expr& firstRow, const Expr& firstColumn,
                          const Expr& rows, const Expr& columns) {
    return streamTiles(b_, kernel_, operand, {tapAt(position), firstRow, firstColumn}, rows,
                       columns, step, stages);
  };

  if (product_.image) {
    const Patches patches{*product_.image, product_.windows, firstRow_,
                          unflatten(position / chunks_, extentsOf(product_.taps)),
                          matrix_ * countOf(product_.depth) + firstDepth};
    left_ = b_.stream(kernel_.operandType, i_, k_, step, stages, patches);
  } else {
    const Expr& element = copiedLoad_.defined() ? copiedLoad_ : product_.left;
    left_ = stream(leftOf(product_, element), firstRow_, firstDepth, i_, k_);
  }

  const Operand right = rightOf(product_);
  if (hasWeights(kernel_, product_)) {
    const Expr slab = matrix_ * stepsOf(problem_, product_) + position;
    const auto packed = [&](const Expr& rows, const Expr& columns, const Exprs& origin) {
      return b_.stream(weightTypeOf(kernel_, product_), rows, columns, step, stages,
                       Box{packWeights(), origin, 1});
    };
    right_ = isPackedByDepth(problem_, product_) ? packed(k_, j, {slab, 0, firstPlace})
                                                 : packed(j, k_, {slab, firstPlace, 0});
  } else if (!isCopyable(kernel_, right) && isCopyable(kernel_, right.transposed())) {
    right_ = stream(right.transposed(), firstDepth, firstPlace, k_, j);
  } else {
    right_ = stream(right, firstPlace, firstDepth, j, k_);
  }
}

Expr ProductBand::streamEpilogue(const Expr& load, const Expr& step, const Expr& firstPlace,
                                 const Expr& j, int stages) {
  return streamTiles(b_, kernel_, {load, product_.batch, product_.rows, product_.columns},
                     {Point().within(product_.batch, matrix_), firstRow_, firstPlace}, i_, j, step,
                     stages);
}

/// The threads that share a row each add up one `part` of a step, while the matrix unit works.
void ProductBand::addRowTerms(const Exprs& partial, const Expr& part) {
  const int64_t run = lengthOf(k_) / lengthOf(part);
  for (size_t index = 0; index < partial.size(); ++index) {
    Expr sum = partial[index];
    for (int64_t next = 0; next < run; ++next) {
      const Expr element = substitute(left_, {k_}, {part * run + next});
      const Expr term = substitute(kernel_.rowSums[index].body, {product_.left}, {element});
      sum = term.op() == Op::Multiply ? multiplyAdd(term.operand(0), term.operand(1), sum)
                                      : sum + term;
    }
    b_.assign(partial[index], sum);
  }
}

Exprs ProductBand::multiply(const Expr& sums, const Expr& first, const Expr& count) {
  const Expr part = kernel_.rowSums.empty() ? Expr() : b_.arange(threadsInRow);
  Exprs rowSums;
  for (const auto& step : kernel_.rowSums) {
    rowSums.push_back(b_.tile({i_, part}, realConstant(step.result.type(), 0)));
  }
  // Each step's product runs while the next step's tiles are awaited, unless it holds registers.
  const bool scaled = copiedLoad_.defined() && copiedLoad_ != product_.left;
  const bool promotes = promotesSums(problem_, product_);
  const int pending = scaled || promotes ? 0 : 1;
  const auto release = [&] {
    b_.release(left_);
    b_.release(right_);
  };
  const Expr partial = promotes ? b_.tile(sums.operands(), sums.type()) : sums;
  b_.inTurn([&] {
    b_.loop(count, [&](const Expr& step) {
      const Point point = tapAt(first + step)
                              .at(product_.depth, firstDepthAt(first + step) + k_)
                              .at(product_.rows, firstRow_ + i_);
      b_.advance(right_);
      b_.advance(left_);
      b_.dot(partial, scaled ? point.with(copiedLoad_, left_).orZero(product_.left) : left_, right_,
             k_, boolean(!promotes));
      if (part.defined()) addRowTerms(rowSums, part);
      b_.waitForDots(pending);
      b_.when(step >= pending, release);
      if (promotes) b_.assign(sums, sums + partial);
    });
  });
  for (Expr& sum : rowSums) sum = b_.reduce(Combiner::Sum, sum, {part});
  b_.waitForDots();
  b_.when((count > 0) & boolean(pending > 0), release);
  return rowSums;
}

}  // namespace smalti::codegen
