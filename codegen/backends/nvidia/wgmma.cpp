#include <algorithm>
#include <deque>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/backends/gpu/left_operand.h"
#include "codegen/backends/nvidia/hopper.h"
#include "codegen/backends/nvidia/ptx.h"
#include "codegen/tile/analysis.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

using ir::Value;
using ir::Values;

/// A pipeline's current stage, as matrix descriptors address it.
class SharedOperand {
 public:
  SharedOperand(Thread& thread, const Expr& tile, const Expr& k, Value firstRow)
      : thread_(thread),
        transposed_(tile.operand(0) == k),
        firstColumn_(constantTerm(tile.operand(1))) {
    const int pipeline = pipelineIndexOf(thread.program, tile);
    staging_ = thread.plan.pipelines[pipeline];
    ir::Function& f = thread.f;
    // The swizzle goes by the bits of each address, so a matrix may start at any row of a stage.
    firstRow = f.add(firstRow, thread.word(constantTerm(tile.operand(0))));
    // Of a transposed one it is a column, at the start of a panel.
    const int64_t rowBytes =
        transposed_ ? staging_.rows * bytesOf(staging_.type) : staging_.swizzleBytes;
    const Value address = f.add(f.read(thread.memories[thread.memoryOfPipeline(pipeline)].base),
                                f.multiply(firstRow, thread.word(rowBytes)));
    start_ = f.shiftRight(f.bitAnd(address, thread.word(0x3FFFF)), thread.word(4));
    // The assembler would move each of so many descriptors to a uniform register on its own. Those
    // of pieces in one stage, it would compute before the loop, and spill.
    if (lengthOf(k) * bytesOf(staging_.type) >= 512 ||
        (thread.program.config.split != Split::None && staging_.stages == 1)) {
      start_ = thread.vendor->uniform(start_);
    }
  }

  /// Whether K runs down the rows.
  bool transposed() const { return transposed_; }

  Value descriptor(int64_t row, int64_t k) const {
    const int64_t swizzle = staging_.swizzleBytes;
    const int64_t bytes = *(transposed_ ? staging_.offsetOf(k, firstColumn_ + row)
                                        : staging_.offsetOf(row, firstColumn_ + k))
                               .integer() *
                          bytesOf(staging_.type);
    const int64_t betweenPanels = transposed_ ? staging_.panelBytes() : 16;
    const int64_t betweenEightRows = 8 * swizzle;
    const int64_t mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : 3;
    ir::Function& f = thread_.f;
    const Value low = f.add(start_, thread_.word(bytes / 16 + (betweenPanels / 16 << 16)));
    const Value high = thread_.word(betweenEightRows / 16 | mode << 30);
    return f.bitcast(f.gather({low, high}), f.module().integer(64));
  }

 private:
  Thread& thread_;
  bool transposed_;
  int64_t firstColumn_;
  Staging staging_{};
  Value start_;
};

/// The same values, which LLVM can no longer move across this point.
Values pinned(ir::Function& f, const Values& values) {
  return Ptx(f).issue("", {}, {}, typesOf(values), values);
}

struct Selections {
  Value word;  ///< None for a dense left operand
  int pair;    ///< Which two threads of four supply it
};

/// One wgmma. `left` is a descriptor, or four registers. Bytes with float sums are e4m3 codes.
Values multiplyMatrices(Ptx& ptx, ElementType leftType, ElementType rightType, const Values& sums,
                        const Values& left, Value right, Value accumulate, bool transposeLeft,
                        bool transposeRight, const Selections& sparsity) {
  const size_t count = sums.size();
  const bool inRegisters = left.size() > 1;
  const bool isFloat = sums[0].type().isFloat(), transposes = bytesOf(rightType) == 2;
  const auto nameOf = [&](ElementType type) {
    if (type == ElementType::Float32) return "tf32";
    if (transposes) return type == ElementType::Float16 ? "f16" : "bf16";
    return isFloat ? "e4m3" : isSigned(type) ? "s8" : "u8";
  };
  const bool sparse = sparsity.word.defined();
  const size_t next = count + left.size();
  std::string text =
      fmt::format("wgmma.mma_async{}.sync.aligned.m64n{}k{}.{}32.{}.{} {}, {}, ${}, {}${}",
                  sparse ? ".sp" : "", count * 2, (sparse ? 64 : 32) / bytesOf(rightType),
                  isFloat ? 'f' : 's', nameOf(leftType), nameOf(rightType), registerList(0, count),
                  inRegisters ? registerList(count, left.size()) : fmt::format("${}", count), next,
                  sparse ? fmt::format("${}, {}, ", next + 2, sparsity.pair) : "", next + 1);
  if (isFloat) text += ", 1, 1";
  SMALTI_CHECK(transposes || !(transposeLeft || transposeRight));
  if (transposes && !inRegisters) text += transposeLeft ? ", 1" : ", 0";
  if (transposes) text += transposeRight ? ", 1" : ", 0";
  Values operands = left;
  operands.insert(operands.end(), {right, accumulate});
  if (sparse) operands.push_back(sparsity.word);
  return ptx.issue(text, operands, {}, typesOf(sums), sums);
}

/// A thread holds two rows of each block, one after the other; an instruction wants them
/// interleaved in pairs of columns. This is the place in the first order of a register of the
/// second.
int64_t heldAt(int64_t block, int64_t fragment, int64_t rowLength) {
  return (block * 2 + fragment / 2 % 2) * rowLength + fragment / 4 * 2 + fragment % 2;
}

/// An accumulator's layout, in pairs of 16-bit values, is that of a left operand in registers. A
/// tf32, or four bytes, take the place of a pair.
Values packLeft(Thread& thread, const Dot& dot) {
  if (pipelineOf(thread.program, dot.left)) return {};
  const ElementType type = operandTypeOf(thread.program, dot);
  const int64_t blocks = thread.plan.distribution.countOf({dot.m()}) / 2;
  ir::Function& f = thread.f;
  const Values words = packLeftOperand(thread, dot, 4 / bytesOf(type));
  const int64_t rowLength = std::ssize(words) / (2 * blocks);
  // The MMA would only cut off the low bits.
  const bool rounds = roundsToTensorFloats(thread.program);
  Values packed;
  for (int64_t block = 0; block < blocks; ++block) {
    for (int64_t word = 0; word < 2 * rowLength; ++word) {
      const Value stored = words[(block * 2 + word % 2) * rowLength + word / 2];
      packed.push_back(rounds ? Ptx(f).roundToTensorFloat(stored)
                              : f.bitcast(stored, f.module().integer(32)));
    }
  }
  return pinned(thread.f, packed);
}

/// For each block of rows, a word with the selections of the thread's two. The first two threads
/// of a row serve one instruction, and the other two the next.
Values packSelections(Thread& thread, const Dot& dot) {
  if (!dot.selection.defined()) return {};
  const Exprs halves =
      thread.atElements(cast(dot.selection, ElementType::UInt32), dot.selection.operands());
  SMALTI_CHECK(lengthOf(dot.k) == 64 &&
               halves.size() == thread.plan.distribution.countOf({dot.m()}));
  Exprs words;
  for (size_t next = 0; next < halves.size(); next += 2)
    words.push_back(halves[next] | halves[next + 1] * 0x10000);
  return pinned(thread.f, evaluate(thread, words));
}

void issue(Thread& thread, const Dot& dot, const Values& registerLeft, const Values& selections) {
  ir::Function& f = thread.f;
  Ptx ptx(f);
  const Distribution& distribution = thread.plan.distribution;
  const ElementType type = operandTypeOf(thread.program, dot);
  const int64_t blocks = distribution.countOf({dot.m()}) / 2;
  const int64_t rowLength = distribution.countOf({dot.n()});
  const int tileK = warpgroupKBytes / bytesOf(type);
  const ElementType leftType = registerLeft.empty() ? pipelineOf(thread.program, dot.left)->type
                               : bytesOf(type) == 1 ? dot.left.type()
                                                    : type;
  const int rightK = tileK * (selections.empty() ? 1 : 2);
  const int64_t steps = lengthOf(dot.k) / rightK;

  const SharedOperand right(thread, dot.right, dot.k, thread.word(0));
  std::optional<SharedOperand> sharedLeft;
  if (registerLeft.empty()) {
    const Value group = thread.program.config.warps == 4
                            ? thread.word(0)
                            : f.divide(thread.warpInConsumer, thread.word(4));
    sharedLeft.emplace(thread, dot.left, dot.k,
                       f.multiply(group, thread.word(blocks * warpgroupM)));
  }

  Values held = thread.read(dot.tile);
  if (isTrue(!dot.accumulate)) held.assign(held.size(), ir::poison(held[0].type()));
  const Value accumulate = evaluate(thread, dot.accumulate);
  for (int64_t step = 0; step < steps; ++step) {
    for (int64_t block = 0; block < blocks; ++block) {
      Values sums(2 * rowLength);
      for (int next = 0; next < sums.size(); ++next)
        sums[next] = held[heldAt(block, next, rowLength)];
      const auto registers = registerLeft.begin() + (sharedLeft ? 0 : (block * steps + step) * 4);
      const Values left = sharedLeft
                              ? Values{sharedLeft->descriptor(block * warpgroupM, step * tileK)}
                              : Values(registers, registers + 4);
      const Selections sparsity{selections.empty() ? Value() : selections[block],
                                static_cast<int>(step)};
      sums = multiplyMatrices(ptx, leftType, type, sums, left, right.descriptor(0, step * rightK),
                              step == 0 ? accumulate : ir::constantLike(accumulate, 1),
                              sharedLeft && sharedLeft->transposed(), right.transposed(), sparsity);
      for (int next = 0; next < sums.size(); ++next)
        held[heldAt(block, next, rowLength)] = sums[next];
    }
  }
  ptx.issue("wgmma.commit_group.sync.aligned");
  thread.write(dot.tile, held);
}

class Wgmma : public MmaLowering {
 public:
  explicit Wgmma(Thread& thread) : thread_(thread), ptx_(thread.f) {}

  void start(std::span<const Dot> dots, const std::function<void()>& meanwhile) override {
    std::vector<Values> registerLefts, selections;
    for (const Dot& dot : dots) {
      registerLefts.push_back(packLeft(thread_, dot));
      selections.push_back(packSelections(thread_, dot));
      if (!isTrue(!dot.accumulate)) pin(dot.tile);
    }
    meanwhile();
    // With a fence for each Dot, the assembler would put off packing a later one's left operand,
    // and spill its Float32s meanwhile.
    ptx_.issue("wgmma.fence.sync.aligned");
    for (size_t next = 0; next < dots.size(); ++next) {
      issue(thread_, dots[next], registerLefts[next], selections[next]);
      running_.push_back(dots[next].tile);
    }
  }

  void wait(int pending) override {
    if (running_.empty()) return;
    ptx_.issue(fmt::format("wgmma.wait_group.sync.aligned {}", pending));
    while (running_.size() > pending) {
      const Expr tile = running_.front();
      running_.pop_front();
      if (std::ranges::count(running_, tile) == 0) pin(tile);
    }
  }

 private:
  void pin(const Expr& tile) { thread_.write(tile, pinned(thread_.f, thread_.read(tile))); }

  Thread& thread_;
  Ptx ptx_;
  /// The tiles of the Dots not yet waited for, oldest first.
  std::deque<Expr> running_;
};

}  // namespace

std::unique_ptr<MmaLowering> createWgmma(Thread& thread) { return std::make_unique<Wgmma>(thread); }

}  // namespace smalti::internal::codegen
