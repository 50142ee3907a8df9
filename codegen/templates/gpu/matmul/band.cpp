#include "codegen/templates/gpu/matmul/band.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/common/handover.h"
#include "codegen/templates/common/traversal.h"

namespace smalti::internal::codegen {
namespace {

Operand leftOf(const Gemm& gemm, const Expr& element) {
  const Operand left{element, gemm.batch, gemm.m, gemm.k};
  return gemm.leftAlongM ? left.transposed() : left;
}

/// The axes of the batch along which the weights differ.
Exprs weightBatchOf(const Gemm& gemm) {
  return {gemm.batch.begin() + gemm.outerRows, gemm.batch.end()};
}

Operand rightOf(const Gemm& gemm) { return {gemm.right, gemm.batch, gemm.n, gemm.k}; }

bool hasWeights(const Stage& stage, const Gemm& gemm) {
  const auto fixed = [](const Exprs& axes) { return countOf(axes).integer(); };
  return isPackable(stage, gemm.right) && fixed(gemm.n) && fixed(gemm.k) && fixed(gemm.taps) &&
         fixed(weightBatchOf(gemm));
}

/// Whether a load's neighbours in memory lie along the last of `axes`.
bool runsAlong(const Expr& element, const Exprs& axes) {
  const Exprs moving = varying(axes);
  return element.op() == Op::Load && !moving.empty() &&
         strideOf(element.operand(0), moving.back()).value_or(0) == 1;
}

/// Whether the right operand's tiles have N along their rows, since it lies so in memory.
bool isRightAlongN(const Problem& problem, const Gemm& gemm) {
  const Stage& stage = problem.stage;
  const Operand right = rightOf(gemm);
  return !isCopyable(stage, right) &&
         (isCopyable(stage, right.transposed()) ||
          (isHalfOnWarpgroups(stage, problem.target) && runsAlong(gemm.right, gemm.n)));
}

/// The steps of one tap.
Expr chunksOf(const Problem& problem, const Gemm& gemm) {
  return ceilDivide(countOf(gemm.k), tileKOf(problem, gemm));
}

/// The left operand if it is a load that can be copied, else such a load inside it.
Expr copiedLoadOf(const Stage& stage, const Gemm& gemm) {
  if (!gemm.taps.empty()) return {};
  // Registers take a left tile only with K along its rows.
  if (gemm.leftAlongM) return isCopyable(stage, leftOf(gemm, gemm.left)) ? gemm.left : Expr();
  for (const Expr& read : collect(gemm.left, Op::Load)) {
    if (isCopyable(stage, leftOf(gemm, read))) return read;
  }
  return {};
}

}  // namespace

Expr interleaved(const Expr& place) {
  return place / 32 * 32 + place / 2 % 4 * 8 + place / 8 % 4 * 2 + place % 2;
}

Packing packingOf(const Problem& problem, const Gemm& gemm) {
  const ElementType type = problem.stage.operandType;
  const int64_t tileK = tileKOf(problem, gemm);
  if (!hasWeights(problem.stage, gemm)) return {tileK};
  // Multiply-adds take their weights by depth, so that a thread's columns are neighbours.
  if (!usesMma(problem.target, type))
    return {.tileK = tileK, .placeGroup = bufferAlignment / bytesOf(type), .byDepth = true};
  const auto layout = accumulatorLayoutOf(problem.target, type);
  if (!layout || layout->run != 2) return {tileK};
  return {.tileK = tileK, .placeGroup = interleavedColumns, .shuffled = true};
}

Expr Packing::placesOf(const Gemm& gemm) const {
  return ceilDivide(countOf(gemm.n), placeGroup) * placeGroup;
}

View Packing::pack(Builder& b, const Gemm& gemm, const Expr& weights, ElementType type) const {
  const Expr chunks = ceilDivide(countOf(gemm.k), tileK), steps = countOf(gemm.taps) * chunks;
  const Exprs batch = weightBatchOf(gemm);
  Exprs axes = b.newAxes({countOf(batch), steps, placesOf(gemm), tileK});
  const Point point = Point()
                          .within(batch, axes[0])
                          .within(gemm.taps, axes[1] / chunks)
                          .at(gemm.n, columnAt(axes[2]))
                          .at(gemm.k, axes[1] % chunks * tileK + axes[3]);
  if (byDepth) std::swap(axes[2], axes[3]);
  const Expr &rows = axes[2].extent(), &columns = axes[3].extent();
  return {b.pack(type, axes, point.orZero(weights)),
          0,
          {countOf(batch) * steps, rows, columns},
          {rows * columns, columns, 1}};
}

ElementType weightTypeOf(const Stage& stage, const Expr& weights) {
  return bytesOf(stage.operandType) == 1 ? weights.type() : stage.operandType;
}

std::optional<Gemm> withLeftAlongM(const Problem& problem, Gemm gemm) {
  if (!isHalfOnWarpgroups(problem.stage, problem.target) || !runsAlong(gemm.left, gemm.m) ||
      !gathersLeft(problem.stage, gemm)) {
    return std::nullopt;
  }
  const Exprs outer = mergeInnermost(varying(gemm.m), {gemm.left.operand(0)}).rows;
  std::erase_if(gemm.m, [&](const Expr& it) { return containsAny(it, outer); });
  gemm.batch = joined({outer, gemm.batch});
  gemm.outerRows = std::ssize(outer);
  gemm.leftAlongM = true;
  return gemm;
}

bool gathersLeft(const Stage& stage, const Gemm& gemm) {
  return !gemm.image && !copiedLoadOf(stage, gemm).defined();
}

bool gathersRight(const Stage& stage, const Gemm& gemm) {
  const Operand right = rightOf(gemm);
  return !hasWeights(stage, gemm) &&
         !(gemm.taps.empty() &&
           (isCopyable(stage, right) || isCopyable(stage, right.transposed())));
}

Feed feedOf(const Stage& stage, const Gemm& gemm) {
  if (gathersLeft(stage, gemm) || gathersRight(stage, gemm)) return Feed::Computed;
  return gemm.image || copiedLoadOf(stage, gemm) == gemm.left ? Feed::Copied : Feed::Scaled;
}

bool isRightAlongK(const Stage& stage, const Gemm& gemm) {
  return hasWeights(stage, gemm) || (gemm.taps.empty() && isCopyable(stage, rightOf(gemm)));
}

int64_t tileKOf(const Problem& problem, const Gemm& gemm) {
  const int bytes = bytesOf(problem.stage.operandType);
  const int64_t depth = countOf(gemm.k).integer().value_or(128);
  if (!usesMma(problem.target, problem.stage.operandType)) {
    // Each tap of a filter over an image's few channels would be mostly padding.
    return gemm.taps.empty() ? 16 : std::clamp<int64_t>(std::bit_ceil<uint64_t>(depth), 4, 16);
  }
  // A step costs TMA the same however shallow it is, so padding is cheap, unless threads compute
  // it.
  const Expr copied = copiedLoadOf(problem.stage, gemm);
  const int64_t deepest = bytes == 1 && copied.defined() && copied != gemm.left ? 64 : 128 / bytes;
  return std::min<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>({depth, 16, 32 / bytes})),
                           deepest);
}

bool splitsRightTiles(const Stage& stage, const Gemm& gemm) {
  return gemm.split != Split::None && !hasWeights(stage, gemm);
}

bool promotesSums(const Problem& problem, const Gemm& gemm) {
  const Stage& stage = problem.stage;
  if (gemm.split != Split::None) return true;
  return problem.target.truncatesFloat8Sums() && multipliesFloat8(stage) &&
         !isTrue(GemmBand::stepsOf(problem, gemm) <= 1);
}

GemmBand::GemmBand(Builder& b, const Problem& problem, const Gemm& gemm, Expr matrix, Expr firstRow,
                   Expr i)
    : b_(b),
      problem_(problem),
      stage_(problem.stage),
      gemm_(gemm),
      packing_(packingOf(problem, gemm)),
      matrix_(std::move(matrix)),
      firstRow_(std::move(firstRow)),
      i_(std::move(i)),
      k_(b.arange(tileKOf(problem, gemm))),
      chunks_(chunksOf(problem, gemm)),
      copiedLoad_(copiedLoadOf(stage_, gemm)) {}

Expr GemmBand::placesOf(const Problem& problem, const Gemm& gemm) {
  return packingOf(problem, gemm).placesOf(gemm);
}

Expr GemmBand::stepsOf(const Problem& problem, const Gemm& gemm) {
  return countOf(gemm.taps) * chunksOf(problem, gemm);
}

Expr GemmBand::columnAt(const Expr& place) const { return packing_.columnAt(place); }

Point GemmBand::atColumn(const Expr& place) const {
  return Point().within(gemm_.batch, matrix_).at(gemm_.n, columnAt(place));
}

Point GemmBand::atResult(const Expr& place) const {
  Point point = atColumn(place).at(gemm_.m, firstRow_ + i_);
  if (gemm_.halo == 0) return point;
  const Expr& pixel = gemm_.m.back();
  return point.onlyIf(point(pixel) < pixel.extent() - gemm_.halo);
}

Expr GemmBand::packedStepAt(const Expr& position) const {
  const Expr tile = position / slides();
  return (tile / chunks_ * slides() + position % slides()) * chunks_ + tile % chunks_;
}

Point GemmBand::tapAt(const Expr& position) const {
  return Point().within(gemm_.batch, matrix_).within(gemm_.taps, position / chunks_);
}

Expr GemmBand::firstKAt(const Expr& position) const { return position % chunks_ * k_.extent(); }

void GemmBand::pipelineOperands(const Expr& step, const Expr& position, const Expr& firstPlace,
                                const Expr& j, int stages) {
  const Expr firstK = firstKAt(position);
  const auto pipeline = [&](const Operand& operand, const Expr& firstRow, const Expr& firstColumn,
                            const Expr& rows, const Expr& columns) {
    return pipelineTiles(b_, stage_, operand, {tapAt(position), firstRow, firstColumn}, rows,
                         columns, step, stages);
  };

  if (gemm_.image) {
    // Only a whole sum has a halo.
    const bool halo = gemm_.halo > 0;
    const Expr tile = halo ? b_.newAxis(step.extent() / slides()) : step;
    const Expr start = packedStepAt(halo ? tile * slides() : position);
    const Patches patches{*gemm_.image, gemm_.windows, firstRow_,
                          unflatten(start / chunks_, extentsOf(gemm_.taps)),
                          tapAt(start)(gemm_.firstChannel) + firstKAt(start)};
    const Expr rows = halo ? b_.newAxis(i_.extent() + roundUp(gemm_.halo, 8)) : i_;
    left_ =
        b_.pipeline(stage_.operandType, rows, k_, tile, leftStagesOf(stages, slides()), patches);
  } else if (gemm_.leftAlongM) {
    left_ = pipeline(leftOf(gemm_, gemm_.left), firstK, firstRow_, k_, i_);
  } else {
    const Expr& element = copiedLoad_.defined() ? copiedLoad_ : gemm_.left;
    left_ = pipeline(leftOf(gemm_, element), firstRow_, firstK, i_, k_);
  }

  const Operand right = rightOf(gemm_);
  if (hasWeights(stage_, gemm_)) {
    const Split split = gemm_.split;
    const Expr matrix = gemm_.outerRows > 0 ? matrix_ % countOf(weightBatchOf(gemm_)) : matrix_;
    const Expr slab = matrix * stepsOf(problem_, gemm_) + packedStepAt(position);
    const auto packed = [&](const Expr& weights) {
      const ElementType type =
          split == Split::None ? weightTypeOf(stage_, weights) : formatOf(split).type;
      const View view = weights_.emplace_back(packing_.pack(b_, gemm_, weights, type));
      return packing_.byDepth
                 ? b_.pipeline(type, k_, j, step, stages, Box{view, {slab, 0, firstPlace}, 1})
                 : b_.pipeline(type, j, k_, step, stages, Box{view, {slab, firstPlace, 0}, 1});
    };
    // The pieces of the longer sums, which hold most weights, are their only copy.
    rights_ = mapped(split == Split::None          ? Exprs{gemm_.right}
                     : split == Split::TensorFloat ? reversiblePiecesOf(gemm_.right)
                                                   : piecesOf(gemm_.right, split),
                     packed);
    for (const Twin& twin : gemm_.twins) rights_.push_back(packed(twin.right));
  } else if (gemm_.split != Split::None) {
    rightPieces_.emplace(b_, stage_, gemm_.split, right,
                         Placement{tapAt(position), firstPlace, firstK}, j, k_, step, stages, 2);
    rights_ = rightPieces_->pieces();
  } else if (isRightAlongN(problem_, gemm_)) {
    rights_ = {pipeline(right.transposed(), firstK, firstPlace, k_, j)};
  } else {
    rights_ = {pipeline(right, firstPlace, firstK, j, k_)};
  }
}

Expr GemmBand::pipelineEpilogue(const Expr& load, const Expr& step, const Expr& firstPlace,
                                const Expr& j, int stages) {
  return pipelineTiles(b_, stage_, {load, gemm_.batch, gemm_.m, gemm_.n},
                       {Point().within(gemm_.batch, matrix_), firstRow_, firstPlace}, i_, j, step,
                       stages);
}

void GemmBand::advance(int64_t slide) {
  if (!rightPieces_) {
    for (const Expr& right : rights_) b_.advance(right);
  }
  if (slide == 0) b_.advance(left_);
}

void GemmBand::release(int64_t slide) {
  if ((slide + 1) % slides() == 0) b_.release(left_);
  if (rightPieces_) return;
  for (const Expr& right : rights_) b_.release(right);
}

void GemmBand::splitRight(const Expr& exists) {
  if (rightPieces_) b_.when(exists, [&] { rightPieces_->advance(b_); });
}

void GemmBand::finishSplitProducts(const Expr& sums, const Expr& place) {
  b_.assign(sums, plusUnbiased(sums, atColumn(place).orZero(gemm_.bias), gemm_.split));
  const Expr isFinite = apply(Op::Abs, {sums}) < INFINITY;
  b_.when(!isFinite, [&] {
    const Expr steps = stepsOf(problem_, gemm_), places = placesOf(problem_, gemm_);
    const Expr whole = b_.tile(sums.operands(), atColumn(place).orZero(gemm_.bias));
    b_.loop(steps * k_.extent(), [&](const Expr& position) {
      const Expr step = position / k_.extent(), k = position % k_.extent();
      const Expr offset = ((matrix_ * steps + step) * places + place) * k_.extent() + k;
      const auto pieceIn = [&](const View& it) {
        return b_.load(it.buffer, offset, place < places);
      };
      const Point term = tapAt(step).at(gemm_.k, firstKAt(step) + k);
      const Expr right = gemm_.split == Split::TensorFloat && !rightPieces_
                             ? wholeOf(mapped(weights_, pieceIn))
                             : term.at(gemm_.n, columnAt(place)).orZero(gemm_.right);
      b_.assign(whole,
                multiplyAdd(term.at(gemm_.m, firstRow_ + i_).orZero(gemm_.left), right, whole));
    });
    b_.assign(sums, where(isFinite, sums, whole));
  });
}

Expr GemmBand::leftAt(const Expr& position) const {
  if (gemm_.halo > 0)
    return withOperands(left_, {i_ + position % slides() * gemm_.windows.back().dilation, k_});
  if (!scalesLeft()) return left_;
  const Point point =
      tapAt(position).at(gemm_.k, firstKAt(position) + k_).at(gemm_.m, firstRow_ + i_);
  const Point copied = point.with(copiedLoad_, left_);
  // Any code of a number will do where the weights are zero, and a Select would round each alone.
  return bytesOf(stage_.operandType) == 1 ? copied(gemm_.left) : copied.orZero(gemm_.left);
}

}  // namespace smalti::internal::codegen
