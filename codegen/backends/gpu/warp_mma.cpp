// A warp goes along K in slices. For each it loads its rows of the left operand and its
// columns of the right, and multiplies every block of the one by every block of the other.
//
// A sum may be taken in any order, so a lane need not hold the very values of k that the
// instruction names, as long as it holds the same ones of both operands. It takes runs that are
// quick to get: sixteen bytes of a pipeline, or the columns that it has of an earlier Dot's tile.

#include <algorithm>
#include <deque>
#include <numeric>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/backends/gpu/left_operand.h"
#include "codegen/llvm/storage.h"
#include "codegen/tile/analysis.h"
#include "ops/expr/expr_walk.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

using ir::Value;
using ir::Values;

/// For each of a lane's lines, its elements in order of k, in pieces of `kRun`.
using Fragments = std::vector<Values>;

/// Vendor::loadMatrices moves matrices of eight rows of this many bytes, a word to each lane.
constexpr int matrixRowBytes = 16;

class WarpDot {
 public:
  WarpDot(Thread& thread, const Dot& dot)
      : thread_(thread),
        f_(thread.f),
        dot_(dot),
        type_(operandTypeOf(thread.program, dot)),
        instruction_(*mmaInstructionOf(thread.target, type_)),
        self_(thread.plan.distribution.thread),
        rows_(thread.plan.distribution.spreads.at(dot.m())),
        columns_(thread.plan.distribution.spreads.at(dot.n())) {
    const int bytes = bytesOf(type_);
    const int parts = instruction_.kParts();
    const bool inRegisters = !pipelineOf(thread.program, dot.left);
    const bool inWords = thread.vendor->loadsMatrices() && bytes <= 4;
    if (instruction_.repeatsOperands) {
      run_ = instruction_.k;
    } else if (inRegisters) {
      run_ = instruction_.columnRun();
    } else if (inWords || instruction_.kRun == 1) {
      // The instruction's own order. Wide types then add up as multiply-adds would.
      run_ = instruction_.kRun;
    } else {
      run_ = std::gcd(lengthOf(dot.k) / parts, bufferAlignment / bytes);
    }
    byMatrices_ = inWords && run_ * bytes == 4;
    slice_ = std::max<int64_t>(instruction_.k, run_ * parts * (byMatrices_ ? 2 : 1));
    SMALTI_CHECK(lengthOf(dot.k) % slice_ == 0);
    if (inRegisters) heldLeft_ = packLeft();
  }

  void multiply(const std::function<void()>& meanwhile) {
    Values sums = evaluate(
        thread_, thread_.atElements(where(dot_.accumulate, dot_.tile, 0), dot_.tile.operands()));
    // Where a UInt8 u cannot be multiplied, u - 128 is, with one more row that is all -128. That
    // row's sums are what the others lack, negated.
    const bool shifts = unsignedLeft() && instruction_.signedOnly;
    const size_t count = sums.size(), width = columns_.offsets.size();
    if (shifts) sums.resize(count + width, ir::zero(sums[0].type()));

    // Loaded matrices are compact enough to be fetched a slice ahead.
    const int64_t ahead = byMatrices_ ? slice_ : 0;
    std::deque<std::pair<Fragments, Fragments>> operands;
    int64_t loaded = 0;
    for (int64_t k = 0; k < lengthOf(dot_.k); k += slice_) {
      for (; loaded <= k + ahead && loaded < lengthOf(dot_.k); loaded += slice_) {
        operands.push_back({loadLeft(loaded), loadRight(loaded)});
      }
      if (shifts) shiftToSigned(operands.front().first);
      multiplySlice(operands.front().first, operands.front().second, sums);
      operands.pop_front();
      if (k == 0 && meanwhile) meanwhile();
    }
    for (size_t index = 0; shifts && index < count; ++index) {
      sums[index] = f_.subtract(sums[index], sums[count + index % width]);
    }
    sums.resize(count);
    thread_.write(dot_.tile, sums);
  }

 private:
  bool unsignedLeft() const { return dot_.left.type() == ElementType::UInt8; }

  void shiftToSigned(Fragments& left) {
    const Value shift = ir::constantLike(left[0][0], -128);
    for (Values& line : left) {
      for (Value& piece : line) piece = f_.bitXor(piece, shift);
    }
    left.emplace_back(left[0].size(), shift);
  }

  size_t piecesIn(int64_t k) const { return k / instruction_.kParts() / instruction_.kRun; }

  void multiplySlice(const Fragments& left, const Fragments& right, Values& sums) {
    const size_t pieces = piecesIn(instruction_.k);
    const size_t lines = instruction_.rows / instruction_.lines;
    const size_t run = instruction_.columnRun();
    for (size_t first = 0; first < piecesIn(slice_); first += pieces) {
      for (size_t column = 0; column < right.size(); ++column) {
        for (size_t row = 0; row < left.size(); row += lines) {
          const auto sumAt = [&](size_t index) -> Value& {
            return sums[((row + index / run) * right.size() + column) * run + index % run];
          };
          Values leftPieces, rightPieces, block;
          for (size_t piece = first; piece < first + pieces; ++piece) {
            for (size_t line = 0; line < lines; ++line)
              leftPieces.push_back(left[row + line][piece]);
            rightPieces.push_back(right[column][piece]);
          }
          for (size_t index = 0; index < lines * run; ++index) block.push_back(sumAt(index));
          block = thread_.vendor->multiplyMatrices(instruction_, leftPieces, rightPieces, block,
                                                   unsignedLeft() && !instruction_.signedOnly);
          for (size_t index = 0; index < lines * run; ++index) sumAt(index) = block[index];
        }
      }
    }
  }

  /// `pieces` are those of each line in turn.
  static Fragments byLine(const Values& pieces, size_t lines) {
    Fragments fragments(lines);
    for (size_t next = 0; next < pieces.size(); ++next)
      fragments[next * lines / pieces.size()].push_back(pieces[next]);
    return fragments;
  }

  Fragments packLeft() {
    const bool repeats = instruction_.repeatsOperands;
    Values pieces =
        packLeftOperand(thread_, dot_, repeats ? instruction_.columnRun() : instruction_.kRun);
    if (repeats) pieces = mapped(pieces, [&](Value it) { return withOtherPart(it); });
    return byLine(pieces, rows_.offsets.size());
  }

  /// The pieces of both parts of a line, in order.
  Value withOtherPart(Value piece) {
    const ir::Type type = piece.type();
    const int count = type.bits() * type.lanes() / 32;
    const Value own = f_.bitcast(piece, thread_.lane.type().withLanes(count));
    const Value second = evaluate(thread_, equal(instruction_.partOf(self_), 1));
    Values words(2 * count);
    for (int word = 0; word < count; ++word) {
      const Value mine = f_.extract(own, word);
      const Value other = thread_.vendor->exchange(mine, instruction_.lines);
      words[word] = f_.select(second, other, mine);
      words[count + word] = f_.select(second, mine, other);
    }
    return f_.bitcast(f_.gather(words), type.withLanes(2 * type.lanes()));
  }

  Fragments loadLeft(int64_t k) {
    if (heldLeft_.empty()) {
      const Expr line = instruction_.lineOf(self_);
      return loadPipeline(dot_.left, rows_.first - line, line, rows_.offsets.size(), true, k);
    }
    Fragments slice;
    for (const Values& line : heldLeft_) {
      slice.emplace_back(line.begin() + piecesIn(k), line.begin() + piecesIn(k + slice_));
    }
    return slice;
  }

  Fragments loadRight(int64_t k) {
    const int run = instruction_.columnRun();
    Expr line = instruction_.lineOf(self_);
    if (instruction_.stridesSums)
      line = line % instruction_.parts * run + line / instruction_.parts;
    return loadPipeline(dot_.right, columns_.first - instruction_.partOf(self_) * run, line,
                        columns_.offsets.size() / run, false, k);
  }

  /// One slice of `blocks` blocks of lines, the first of which starts at `band`.
  Fragments loadPipeline(const Expr& tile, const Expr& band, const Expr& line, size_t blocks,
                         bool isLeft, int64_t k) {
    const bool transposed = tile.operand(0) == dot_.k;
    if (byMatrices_ && (!transposed || bytesOf(type_) == 2)) {
      return loadMatrices(tile, band, blocks, isLeft, k);
    }
    const Expr element = thread_.lowered(tile);
    const Exprs axes = {tile.operand(transposed ? 1 : 0), dot_.k};
    const Expr start = instruction_.repeatsOperands ? 0 : instruction_.partOf(self_) * run_;
    Exprs elements;
    for (size_t block = 0; block < blocks; ++block) {
      for (int64_t turn = 0; turn < slice_; turn += run_ * instruction_.kParts()) {
        for (int64_t next = 0; next < run_; ++next) {
          elements.push_back(substitute(
              element, axes, {band + block * instruction_.lines + line, start + k + turn + next}));
        }
      }
    }
    // LLVM only sees element by element that a loaded value need not be widened and rounded.
    const Values values =
        mapped(evaluate(thread_, elements), [&](Value it) { return ir::toStorage(f_, it, type_); });
    Values pieces;
    for (auto next = values.begin(); next != values.end(); next += instruction_.kRun)
      pieces.push_back(f_.gather({next, next + instruction_.kRun}));
    return byLine(pieces, blocks);
  }

  /// Two blocks of lines by two along K at a time, in the order in which the instruction takes
  /// its registers. Each group of eight lanes gives the addresses of one matrix's rows.
  Fragments loadMatrices(const Expr& tile, const Expr& band, size_t blocks, bool isLeft,
                         int64_t k) {
    const int pipeline = pipelineIndexOf(thread_.program, tile);
    const Staging& staging = thread_.plan.pipelines[pipeline];
    const bool transposed = tile.operand(0) == dot_.k;
    const Expr low = self_ / 8 % 2, high = self_ / 16 % 2, within = self_ % 8;
    Fragments fragments(blocks);
    for (size_t block = 0; block < blocks; block += 2) {
      const bool both = block + 1 < blocks;
      const bool linesFirst = isLeft && both;
      const Expr line = band + (block + (linesFirst ? low : both ? high : 0)) * instruction_.lines;
      const Expr position = k + (linesFirst ? high : low) * (matrixRowBytes / bytesOf(type_));
      const auto [address, offset] =
          sharedAddressOf(thread_, thread_.memoryOfPipeline(pipeline),
                          transposed ? staging.offsetOf(position + within, line)
                                     : staging.offsetOf(line + within, position));
      const Values words = thread_.vendor->loadMatrices(address, offset, both ? 4 : 2, transposed);
      for (size_t word = 0; word < words.size(); ++word) {
        fragments[block + (linesFirst ? word % 2 : word / 2)].push_back(words[word]);
      }
    }
    return fragments;
  }

  Thread& thread_;
  ir::Function& f_;
  const Dot& dot_;
  ElementType type_;
  const MmaInstruction& instruction_;
  const Expr& self_;
  const Spread& rows_;
  const Spread& columns_;
  int64_t run_;  ///< Of neighbours along K that a lane holds
  int64_t slice_;
  bool byMatrices_;
  Fragments heldLeft_;
};

/// Dots on the target's MmaInstruction, which are done as soon as they are started.
class WarpMma : public MmaLowering {
 public:
  explicit WarpMma(Thread& thread) : thread_(thread) {}

  void start(std::span<const Dot> dots, const std::function<void()>& meanwhile) override {
    std::vector<WarpDot> prepared;
    for (const Dot& dot : dots) prepared.emplace_back(thread_, dot);
    for (WarpDot& dot : prepared) dot.multiply(&dot == prepared.data() ? meanwhile : nullptr);
  }

 private:
  Thread& thread_;
};

}  // namespace

std::unique_ptr<MmaLowering> createWarpMma(Thread& thread) {
  return std::make_unique<WarpMma>(thread);
}

}  // namespace smalti::internal::codegen
