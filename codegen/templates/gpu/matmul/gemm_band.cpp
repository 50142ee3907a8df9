#include <algorithm>
#include <bit>

#include "codegen/backends/gpu/distribution.h"
#include "codegen/templates/gpu/matmul/gemm.h"
#include "ops/expr/expr_walk.h"

namespace smalti::internal::codegen {
namespace {

/// A row of the MMA unit's results lies in this many neighbouring threads.
constexpr int64_t threadsInRow = 4;

Operand leftOf(const Gemm& gemm, const Expr& element) {
  return {element, gemm.batch, gemm.rows, gemm.depth};
}

Operand rightOf(const Gemm& gemm) { return {gemm.right, gemm.batch, gemm.columns, gemm.depth}; }

bool hasWeights(const Kernel& kernel, const Gemm& gemm) {
  const auto fixed = [](const Exprs& axes) { return countOf(axes).integer(); };
  return isPackable(kernel, gemm.right) && fixed(gemm.columns) && fixed(gemm.depth) &&
         fixed(gemm.taps) && fixed(gemm.batch);
}

ElementType weightTypeOf(const Kernel& kernel, const Gemm& gemm) {
  return bytesOf(kernel.operandType) == 1 ? gemm.right.type() : kernel.operandType;
}

bool isShuffled(const Problem& problem, const Gemm& gemm) {
  const ElementType type = problem.kernel.operandType;
  const MmaInstruction* instruction = mmaInstructionOf(problem.target, type);
  return hasWeights(problem.kernel, gemm) &&
         (instruction ? instruction->columnRun() == 2 : usesWarpgroups(problem.target, type));
}

/// Multiply-adds take their weights by depth, so that a thread's columns are neighbours.
bool isPackedByDepth(const Problem& problem, const Gemm& gemm) {
  return hasWeights(problem.kernel, gemm) && !usesMma(problem.target, problem.kernel.operandType);
}

/// The left operand if it is a load that can be copied, else such a load inside it.
Expr copiedLoadOf(const Kernel& kernel, const Gemm& gemm) {
  if (!gemm.taps.empty()) return {};
  for (const Expr& read : collect(gemm.left, Op::Load)) {
    if (isCopyable(kernel, leftOf(gemm, read))) return read;
  }
  return {};
}

}  // namespace

Expr interleaved(const Expr& place) {
  return place / 32 * 32 + place / 2 % 4 * 8 + place / 8 % 4 * 2 + place % 2;
}

Feed feedOf(const Kernel& kernel, const Gemm& gemm) {
  const Operand right = rightOf(gemm);
  const bool rightCopied =
      hasWeights(kernel, gemm) ||
      (gemm.taps.empty() && (isCopyable(kernel, right) || isCopyable(kernel, right.transposed())));
  const Expr copied = copiedLoadOf(kernel, gemm);
  if (!rightCopied || !(gemm.image || copied.defined())) return Feed::Computed;
  return gemm.image || copied == gemm.left ? Feed::Copied : Feed::Scaled;
}

bool isCopiedAlongK(const Kernel& kernel, const Gemm& gemm) {
  return feedOf(kernel, gemm) == Feed::Copied &&
         (hasWeights(kernel, gemm) || isCopyable(kernel, rightOf(gemm)));
}

int64_t tileKOf(const Problem& problem, const Gemm& gemm) {
  const int bytes = bytesOf(problem.kernel.operandType);
  const int64_t depth = countOf(gemm.depth).integer().value_or(128);
  if (!usesMma(problem.target, problem.kernel.operandType)) {
    // Each tap of a filter over an image's few channels would be mostly padding.
    return gemm.taps.empty() ? 16 : std::clamp<int64_t>(std::bit_ceil<uint64_t>(depth), 4, 16);
  }
  // A step costs TMA the same however shallow it is, so padding is cheap.
  return std::min<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>({depth, 16, 32 / bytes})),
                           128 / bytes);
}

bool promotesSums(const Problem& problem, const Gemm& gemm) {
  const Kernel& kernel = problem.kernel;
  return bytesOf(kernel.operandType) == 1 && isFloat(kernel.result.type()) &&
         !isTrue(GemmBand::stepsOf(problem, gemm) <= 1);
}

Expr pipelinableEpilogueLoad(const Kernel& kernel, const Gemm& gemm, const Exprs& values) {
  Expr found;
  forEachNode(values, [&](const Expr& node) {
    if (node.op() == Op::Load && containsAny(node, gemm.rows) &&
        isCopyable(kernel, {node, gemm.batch, gemm.rows, gemm.columns})) {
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

GemmBand::GemmBand(Builder& b, const Problem& problem, const Gemm& gemm, Expr matrix, Expr firstRow,
                   Expr i)
    : b_(b),
      problem_(problem),
      kernel_(problem.kernel),
      gemm_(gemm),
      matrix_(std::move(matrix)),
      firstRow_(std::move(firstRow)),
      i_(std::move(i)),
      k_(b.arange(tileKOf(problem, gemm))),
      chunks_(ceilDivide(countOf(gemm.depth), k_.extent())),
      copiedLoad_(copiedLoadOf(kernel_, gemm)) {}

Expr GemmBand::placesOf(const Problem& problem, const Gemm& gemm) {
  const int64_t group = isShuffled(problem, gemm) ? interleavedColumns
                        : isPackedByDepth(problem, gemm)
                            ? bufferAlignment / bytesOf(problem.kernel.operandType)
                            : 1;
  return ceilDivide(countOf(gemm.columns), group) * group;
}

Expr GemmBand::stepsOf(const Problem& problem, const Gemm& gemm) {
  return countOf(gemm.taps) * ceilDivide(countOf(gemm.depth), tileKOf(problem, gemm));
}

Expr GemmBand::columnAt(const Expr& place) const {
  return isShuffled(problem_, gemm_) ? interleaved(place) : place;
}

Point GemmBand::atColumn(const Expr& place) const {
  return Point().within(gemm_.batch, matrix_).at(gemm_.columns, columnAt(place));
}

Point GemmBand::atResult(const Expr& place) const {
  return atColumn(place).at(gemm_.rows, firstRow_ + i_);
}

Point GemmBand::tapAt(const Expr& position) const {
  return Point().within(gemm_.batch, matrix_).within(gemm_.taps, position / chunks_);
}

Expr GemmBand::firstKAt(const Expr& position) const { return position % chunks_ * k_.extent(); }

/// As [matrix and step][place][depth], so that every tile is one run of memory, unless by depth.
View GemmBand::packWeights() {
  const Expr steps = stepsOf(problem_, gemm_);
  const Expr places = placesOf(problem_, gemm_);
  const Expr& depth = k_.extent();
  Exprs axes = {b_.newAxis(countOf(gemm_.batch)), b_.newAxis(steps), b_.newAxis(places),
                b_.newAxis(depth)};
  const Point point = Point()
                          .within(gemm_.batch, axes[0])
                          .within(gemm_.taps, axes[1] / chunks_)
                          .at(gemm_.columns, columnAt(axes[2]))
                          .at(gemm_.depth, firstKAt(axes[1]) + axes[3]);
  if (isPackedByDepth(problem_, gemm_)) std::swap(axes[2], axes[3]);
  const Expr &rows = axes[2].extent(), &columns = axes[3].extent();
  return {b_.pack(weightTypeOf(kernel_, gemm_), axes, point.orZero(gemm_.right)),
          0,
          {countOf(gemm_.batch) * steps, rows, columns},
          {rows * columns, columns, 1}};
}

void GemmBand::pipelineOperands(const Expr& step, const Expr& position, const Expr& firstPlace,
                                const Expr& j, int stages) {
  const Expr firstK = firstKAt(position);
  const auto pipeline = [&](const Operand& operand, const Expr& firstRow, const Expr& firstColumn,
                            const Expr& rows, const Expr& columns) {
    return pipelineTiles(b_, kernel_, operand, {tapAt(position), firstRow, firstColumn}, rows,
                         columns, step, stages);
  };

  if (gemm_.image) {
    const Patches patches{*gemm_.image, gemm_.windows, firstRow_,
                          unflatten(position / chunks_, extentsOf(gemm_.taps)),
                          matrix_ * countOf(gemm_.depth) + firstK};
    left_ = b_.pipeline(kernel_.operandType, i_, k_, step, stages, patches);
  } else {
    const Expr& element = copiedLoad_.defined() ? copiedLoad_ : gemm_.left;
    left_ = pipeline(leftOf(gemm_, element), firstRow_, firstK, i_, k_);
  }

  const Operand right = rightOf(gemm_);
  if (hasWeights(kernel_, gemm_)) {
    const Expr slab = matrix_ * stepsOf(problem_, gemm_) + position;
    const auto packed = [&](const Expr& rows, const Expr& columns, const Exprs& origin) {
      return b_.pipeline(weightTypeOf(kernel_, gemm_), rows, columns, step, stages,
                         Box{packWeights(), origin, 1});
    };
    right_ = isPackedByDepth(problem_, gemm_) ? packed(k_, j, {slab, 0, firstPlace})
                                              : packed(j, k_, {slab, firstPlace, 0});
  } else if (!isCopyable(kernel_, right) && isCopyable(kernel_, right.transposed())) {
    right_ = pipeline(right.transposed(), firstK, firstPlace, k_, j);
  } else {
    right_ = pipeline(right, firstPlace, firstK, j, k_);
  }
}

Expr GemmBand::pipelineEpilogue(const Expr& load, const Expr& step, const Expr& firstPlace,
                                const Expr& j, int stages) {
  return pipelineTiles(b_, kernel_, {load, gemm_.batch, gemm_.rows, gemm_.columns},
                       {Point().within(gemm_.batch, matrix_), firstRow_, firstPlace}, i_, j, step,
                       stages);
}

/// The threads that share a row each add up one `part` of a step, while the MMA unit works.
void GemmBand::addRowTerms(const Exprs& partial, const Expr& part) {
  const int64_t run = lengthOf(k_) / lengthOf(part);
  for (size_t index = 0; index < partial.size(); ++index) {
    Expr sum = partial[index];
    for (int64_t next = 0; next < run; ++next) {
      const Expr element = substitute(left_, {k_}, {part * run + next});
      const Expr term = substitute(kernel_.rowSums[index].body, {gemm_.left}, {element});
      sum = term.op() == Op::Multiply ? multiplyAdd(term.operand(0), term.operand(1), sum)
                                      : sum + term;
    }
    b_.assign(partial[index], sum);
  }
}

Exprs GemmBand::multiply(const Expr& sums, const Expr& first, const Expr& count) {
  const Expr part = kernel_.rowSums.empty() ? Expr() : b_.arange(threadsInRow);
  Exprs rowSums;
  for (const auto& step : kernel_.rowSums) {
    rowSums.push_back(b_.tile({i_, part}, realConstant(step.result.type(), 0)));
  }
  // Each step's matmul runs while the next step's tiles are awaited, unless it holds registers.
  const bool scaled = copiedLoad_.defined() && copiedLoad_ != gemm_.left;
  const bool promotes = promotesSums(problem_, gemm_);
  const int pending = scaled || promotes ? 0 : 1;
  const auto release = [&] {
    b_.release(left_);
    b_.release(right_);
  };
  const Expr partial = promotes ? b_.tile(sums.operands(), sums.type()) : sums;
  b_.pingPong([&] {
    b_.loop(count, [&](const Expr& step) {
      const Point point = tapAt(first + step)
                              .at(gemm_.depth, firstKAt(first + step) + k_)
                              .at(gemm_.rows, firstRow_ + i_);
      b_.advance(right_);
      b_.advance(left_);
      b_.dot(partial, scaled ? point.with(copiedLoad_, left_).orZero(gemm_.left) : left_, right_,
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

}  // namespace smalti::internal::codegen
