// Matmuls of bfloat16s or of quantised integers, by weights. The weights lie in panels,
// [panel][depth / group][tile columns][group], where a group fills a word of the left operand. Each
// task converts its rows of that operand into scratch memory; for a convolution, that also lays out
// each pixel's window as a row. See dot.h for the instructions.
//
// Quantised operands are bytes less a zero point. Every x86 multiplies 16-bit integers, which hold
// such differences, and adds the matmuls without saturating. The instructions for bytes are twice
// as fast or more, so where the weights fit in Int8 the zero point comes out of the sum:
//
//   sum((x - zero) * w) = sum(x * w) - zero * sum(w)

#include <algorithm>
#include <utility>

#include "codegen/backends/cpu/dot.h"
#include "codegen/templates/common/traversal.h"
#include "codegen/templates/cpu/common/parts.h"
#include "codegen/templates/cpu/matmul/gemm.h"
#include "codegen/templates/cpu/matmul/orientation.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::cpu {
namespace {

using enum ElementType;

/// Fewer rows than this leave AMX waiting for the weights as long as vectors would.
constexpr int64_t fewestMatrixRows = 5;
/// Four instructions of 16 cycles, whose operands the second-level cache supplies at half the rate.
constexpr double cyclesPerMatrixStep = 128;

struct NarrowOperands {
  ElementType leftType;
  ElementType rightType;
  /// The left operand plus `shift`, which fits in `leftType`, as `shift` itself does.
  Expr left;
  Expr shift;  ///< The same all along the depth
};

bool fits(const Expr& value, ElementType type) {
  const Bounds range = rangeOf(value), room = rangeOf(type);
  return range.low >= room.low && range.high <= room.high;
}

std::optional<NarrowOperands> asBytes(const Target& target, const Expr& left, const Exprs& depth) {
  const bool centred = left.op() == Op::Subtract;
  const Expr byte = centred ? left.operand(0) : left;
  const Expr zero = centred ? left.operand(1) : integerConstant(Int32, 0);
  if (byte.op() != Op::Cast || bytesOf(byte.operand(0).type()) != 1 ||
      !isInteger(byte.operand(0).type()) || !fits(zero, byte.operand(0).type()) ||
      containsAny(zero, depth)) {
    return std::nullopt;
  }
  const ElementType type = leftByteOf(target);
  const int64_t flip = rangeOf(type).low - rangeOf(byte).low;
  return NarrowOperands{type, Int8, byte + flip, zero + flip};
}

/// Nothing if the kernel's own type must serve.
std::optional<NarrowOperands> narrowOperands(const Problem& problem, const Contract& contract) {
  const Expr &left = contract.left, &right = contract.right;
  const auto& [stage, target, sizes] = problem;
  // These instructions take subnormals as zero, so a model's own bfloat16s are not enough: the user
  // must have asked for that precision.
  if (stage.operandType == BFloat16 && target.bfloatDots != DotUnit::None)
    return NarrowOperands{BFloat16, BFloat16, left, realConstant(Float32, 0)};
  if (stage.result.type() != Int32 || !fits(left, Int16) || !fits(right, Int16)) {
    return std::nullopt;
  }
  if (target.byteDots != DotUnit::None ? fits(right, Int8) : addsPairsOfBytes(target, right)) {
    if (auto bytes = asBytes(target, left, contract.k)) return bytes;
  }
  return NarrowOperands{Int16, fits(right, Int8) ? Int8 : Int16, left, integerConstant(Int32, 0)};
}

class NarrowGemm {
 public:
  NarrowGemm(const Problem& problem, const Contract& contract, Expr inside, NarrowOperands operands)
      : problem_(problem),
        contract_(inMemoryOrder(problem, contract)),
        inside_(std::move(inside)),
        operands_(std::move(operands)),
        type_(problem.stage.result.type()),
        rows_(countOf(contract_.m)),
        columns_(countOf(contract_.n)),
        depth_(*countOf(contract_.k).integer()),
        group_(wordBytes / bytesOf(operands_.leftType)),
        hasMatrix_(dotUnitOf(problem.target, operands_.leftType) == DotUnit::Tiles),
        usesMatrix_(hasMatrix_ && size(rows_) >= fewestMatrixRows),
        matrixDepth_(matrixRowBytes / bytesOf(operands_.leftType)),
        paddedDepth_(roundUp(depth_, hasMatrix_ ? matrixDepth_ : group_)),
        tile_(registerTile()),
        rowTiles_(ceilDivide(rows_, tile_.rows)),
        panels_(divideUp(*columns_.integer(), tile_.columns)),
        pitch_(pitchFor(problem.target, operands_.leftType, paddedDepth_)),
        b_(problem.stage,
           fmt::format("matmul_{}_{}x{}", nameOf(operands_.leftType), tile_.rows, tile_.columns)) {}

  Program write() {
    const Block block = blockSize();
    const Cut down(b_, problem_, rowTiles_, block.rows),
        across(b_, problem_, panels_, block.columns);
    const Exprs task = b_.tasks({down.blocks, across.blocks});
    const Share rowTiles = down[task[0]], panels = across[task[1]];
    left_ = b_.scratch(operands_.leftType, block.rows * tile_.rows * pitch_);
    right_ = packRight();
    b_.loop(rowTiles.count, [&](const Expr& rowTile) {
      b_.loop(tile_.rows, [&](const Expr& i) {
        stageRow((rowTile * tile_.rows + i) * pitch_,
                 rowOf(rowTiles.first + rowTile, i, tile_.rows, rows_));
      });
    });
    if (isShifted()) stageOnes();

    b_.loop(panels.count, [&](const Expr& localPanel) {
      const Expr panel = panels.first + localPanel;
      if (isShifted()) sumColumns(panel);
      b_.loop(rowTiles.count, [&](const Expr& rowTile) {
        const Expr next = nextPanel(b_, panel, panels, block) * (paddedDepth_ * tile_.columns);
        const Lookahead lookahead(b_, right_, next, paddedDepth_, tile_.columns, block.rows,
                                  rowTile);
        forPanel(b_, tile_, columns_, panel, [&](const PanelTile& tile) {
          multiply(tile, rowTile, rowTiles.first + rowTile, lookahead);
        });
      });
    });
    return b_.finish(problem_.sizes);
  }

  double cycles() const { return blockSize().cycles; }

 private:
  int64_t size(const Expr& extent) const { return mostOf(extent, problem_.sizes); }
  bool isShifted() const { return operands_.shift != cast(0, type_); }

  RegisterTile registerTile() const {
    if (usesMatrix_)
      return {matrixSide, matrixSide, matrixSide, cyclesPerMatrixStep / matrixDepth_};
    // Otherwise pairs need a register for their matmuls, and fours one more for ones to add by.
    const bool inOneStep = dotUnitOf(problem_.target, operands_.leftType) != DotUnit::None;
    RegisterTile tile = chooseTile(problem_, rows_, hasMatrix_ ? matrixSide : columns_,
                                   {.evenRows = true,
                                    .narrowsLastPanel = true,
                                    .spareRegisters = inOneStep ? 0 : group_ / 2,
                                    .vectors = hasMatrix_ ? 2 : 0});
    tile.cyclesPerStep /= inOneStep ? group_ : 2;
    return tile;
  }

  Block blockSize() const {
    const double staging =
        depth_ * (bytesOf(type_) * cyclesPerFarByte + 2.0 / lanesOf(problem_.target, type_));
    const double fetch = paddedDepth_ * bytesOf(operands_.rightType) * cyclesPerFarByte;
    const double multiplying = paddedDepth_ * tile_.cyclesPerStep;
    const int64_t room =
        roomFor(problem_.target, 2 * tile_.rows * pitch_ * bytesOf(operands_.leftType));
    const Side rows{size(rowTiles_), std::max<int64_t>(room, 4), tile_.rows * staging};
    const Side panels{panels_, panels_, tile_.columns * fetch + (isShifted() ? paddedDepth_ : 0)};
    return chooseBlock(problem_.target, 1, rows, panels,
                       multiplying + tile_.rows * tile_.columns / 8.0);
  }

  int packRight() {
    const Exprs axes = b_.newAxes({panels_, paddedDepth_ / group_, tile_.columns, group_});
    const Point point = Point()
                            .at(contract_.n, axes[0] * tile_.columns + axes[2])
                            .at(contract_.k, axes[1] * group_ + axes[3]);
    return b_.pack(operands_.rightType, axes, orZero(point, contract_.right));
  }

  void storeLeft(int buffer, const Expr& offset, const Expr& value, const Expr& mask) {
    b_.store(buffer, offset, cast(value, computeType(operands_.leftType)), mask);
  }

  /// Vectors run along the last axis of the depth. Padding reads as the shift, which stands for
  /// zero.
  void stageRow(const Expr& start, const Expr& row) {
    const Exprs outer(contract_.k.begin(), contract_.k.end() - 1);
    const int64_t length = lengthOf(contract_.k.back());
    const int64_t lanes = lanesOf(problem_.target, type_);
    const Expr lane = b_.arange(length % (4 * lanes) == 0 ? 4 * lanes : lanes);
    b_.loop(countOf(outer), [&](const Expr& run) {
      const Point first = Point().within(contract_.m, row).within(outer, run);
      sweep(b_, length, lane, [&](const Expr& k, const Expr& mask) {
        Point point = first.with(contract_.k.back(), k);
        const Expr shift = point(operands_.shift), inside = point(inside_);
        point.valid = mask & inside;
        storeLeft(left_, start + run * length + k, where(inside, point(operands_.left), shift),
                  mask);
      });
    });
    sweep(b_, paddedDepth_ - depth_, b_.arange(lanes),
          [&](const Expr& k, const Expr& mask) { storeLeft(left_, start + depth_ + k, 0, mask); });
  }

  void stageOnes() {
    ones_ = b_.scratch(operands_.leftType, group_);
    columnSums_ = b_.scratch(type_, tile_.columns);
    storeLeft(ones_, b_.arange(group_), 1, boolean(true));
  }

  DotPanel weightsOf(const Expr& panel) const {
    return {right_,       operands_.rightType, panel * paddedDepth_ * tile_.columns,
            paddedDepth_, tile_.columns,       group_};
  }

  void sumColumns(const Expr& panel) {
    const auto [i, j] = b_.arange(1, tile_.columns);
    const Expr sums = b_.tile({i, j}, type_);
    const Line ones = [&](const Expr& k) { return b_.load(ones_, k % group_); };
    sumDots(b_, sums, ones, weightsOf(panel), group_, {});
    b_.store(columnSums_, j, sums);
  }

  void multiply(const PanelTile& tile, const Expr& localRowTile, const Expr& rowTile,
                const Lookahead& lookahead) {
    const auto& [i, j, panel, inside] = tile;
    Point point = Point()
                      .within(contract_.n, panel * tile_.columns + j)
                      .within(contract_.m, rowOf(rowTile, i, rows_));
    point.valid = inside;
    if (!usesMatrix_) prefetchOutputs(b_, problem_.stage, point, j);
    const Expr sums = b_.tile({i, j}, type_);
    const Expr row = (localRowTile * tile_.rows + i) * pitch_;
    const Line left = [&](const Expr& k) { return b_.load(left_, row + k); };
    sumDots(b_, sums, left, weightsOf(panel), usesMatrix_ ? matrixDepth_ : group_, lookahead);
    Expr addend = point(contract_.bias);
    if (isShifted()) addend = addend - point(operands_.shift) * b_.load(columnSums_, j);
    if (usesMatrix_) return storeThroughScratch(b_, problem_.stage, point, sums, addend);
    b_.assign(sums, sums + addend);
    storeTile(b_, problem_.stage, point, sums);
  }

  const Problem& problem_;
  Contract contract_;
  Expr inside_;
  NarrowOperands operands_;
  ElementType type_;
  Expr rows_;
  Expr columns_;
  int64_t depth_;
  int64_t group_;
  bool hasMatrix_;  ///< Decides how weights are packed, which may not depend on the rows
  bool usesMatrix_;
  int64_t matrixDepth_;
  int64_t paddedDepth_;
  RegisterTile tile_;
  Expr rowTiles_;
  int64_t panels_;
  int64_t pitch_;
  Builder b_;

  // Buffers
  int left_ = 0;
  int right_ = 0;
  int ones_ = 0;
  int columnSums_ = 0;  ///< Of the current panel
};

}  // namespace

Candidates narrowGemm(const Problem& problem, Contract contract, const Expr& inside) {
  contract.m.insert(contract.m.begin(), contract.batch.begin(), contract.batch.end());
  if (containsAny(contract.right, std::exchange(contract.batch, {})) ||
      !isPackable(problem.stage, contract.right) || contract.k.empty() ||
      countOf(contract.k).integer().value_or(0) == 0 || !countOf(contract.n).integer()) {
    return {};
  }
  const auto operands = narrowOperands(problem, contract);
  if (!operands) return {};
  return {[=] { return NarrowGemm(problem, contract, inside, *operands).write(); }};
}

double narrowGemmCycles(const Problem& problem, const Contract& contract) {
  const auto operands = narrowOperands(problem, contract);
  return NarrowGemm(problem, contract, boolean(true), operands.value()).cycles();
}

}  // namespace smalti::internal::codegen::cpu
