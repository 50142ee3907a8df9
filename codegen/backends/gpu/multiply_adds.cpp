// One task's Dots, where no MMA unit takes them: each thread multiplies out of shared memory.
//
// A Dot need not be done before it is waited for. So in a long GEMM the last k of a step is
// multiplied during the next step, while that one's first operands are on their way:
//
//   barrier | load 0 | multiply 15 | load 1 | multiply 0 | ... | load 15 | multiply 14 | barrier

#include <algorithm>
#include <numeric>
#include <utility>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/tile/analysis.h"
#include "ops/expr/expr_walk.h"

namespace smalti::internal::codegen {
namespace {

using ir::Value;
using ir::Values;

/// Unrolling K twice as far was 2 to 18% slower on an H100.
constexpr int64_t mostUnrolled = 16;
/// With this many sums, a thread has registers to spare for starting copies between multiply-adds.
constexpr size_t sumsOfRoomyThread = 128;
constexpr int64_t kOfCopies = 4;

/// A program's one Dot, if it adds to Float32 sums that stay in flight from step to step.
const Dot* longGemmOf(const Program& program, const Target& target) {
  const std::vector<const Dot*> dots = statementsOf<Dot>(program);
  const bool overlaps =
      std::ranges::any_of(statementsOf<WaitForDots>(program),
                          [](const WaitForDots* wait) { return wait->pending > 0; });
  if (dots.size() != 1 || !overlaps) return nullptr;
  const Dot& dot = *dots[0];
  const bool suits = dot.tile.type() == ElementType::Float32 && isTrue(dot.accumulate) &&
                     !usesMma(target, operandTypeOf(program, dot));
  return suits ? &dot : nullptr;
}

/// What a thread multiplies at one k.
struct Factors {
  ir::Values rows, columns;
};

class MultiplyAdds : public MmaLowering {
 public:
  explicit MultiplyAdds(Thread& thread) : thread_(thread), f_(thread.f) {
    const Dot* dot = longGemmOf(thread.program, thread.target);
    if (dot == nullptr) return;
    longSums_ = dot->tile;
    if (!wantsLeftTransposed(*dot, thread.program, thread.target)) return;
    const auto slotsFor = [&](const Expr& lines) {
      Values slots(thread.plan.distribution.countOf({lines}));
      for (Value& slot : slots)
        slot = f_.allocate(ir::zero(f_.module().real(ElementType::Float32)));
      return slots;
    };
    held_ = {slotsFor(dot->m()), slotsFor(dot->n())};
  }

  void start(std::span<const Dot> dots, const std::function<void()>& meanwhile) override {
    for (const Dot& dot : dots) multiply(dot, meanwhile);
  }

  void wait(int pending) override {
    if (pending > 0 || !longSums_.defined()) return;
    Values sums = thread_.read(longSums_);
    if (!held_.rows.empty()) addHeldProducts(sums);
    // Adding zero moves them to other registers. A vector store would otherwise tie each sum to the
    // register bank of the operand that it meets in every multiply-add.
    for (Value& sum : sums) sum = f_.add(sum, ir::zero(sum.type()));
    thread_.write(longSums_, sums);
  }

 private:
  Expr stagedLeft(const Dot& dot) {
    if (pipelineOf(thread_.program, dot.left)) return dot.left;
    const Staging staging = stagingOfLeft(dot, thread_.plan);
    const Expr& row = dot.m();
    const int memory = thread_.exchangeMemory();
    thread_.memories[memory].type = staging.type;
    std::vector<Write> writes;
    addWrites(thread_, memory, staging, {row, dot.k}, dot.left, thread_.plan.distribution, writes);
    store(thread_, writes, [&] { thread_.syncConsumer(); });
    thread_.syncConsumer();
    return load(memory, staging.type, {staging.offsetOf(row, dot.k)});
  }

  /// To and fro, so that each multiply-add shares an operand with the one before.
  void addProducts(Values& sums, const Factors& factors) {
    const size_t width = factors.columns.size();
    for (size_t turn = 0; turn < sums.size(); ++turn) {
      const size_t row = turn / width;
      const size_t column = row % 2 == 0 ? turn % width : width - 1 - turn % width;
      const Value left = factors.rows[row], right = factors.columns[column];
      Value& sum = sums[row * width + column];
      sum = sum.type().isFloat() ? f_.intrinsic("llvm.fmuladd", {left, right, sum}, {sum.type()})
                                 : f_.add(sum, f_.multiply(left, right));
    }
  }

  void addHeldProducts(Values& sums) {
    Factors factors = held_;
    for (Values* side : {&factors.rows, &factors.columns}) {
      for (Value& slot : *side) {
        const Value value = f_.read(slot);
        f_.write(std::exchange(slot, value), ir::zero(value.type()));
      }
    }
    addProducts(sums, factors);
  }

  void multiply(const Dot& dot, const std::function<void()>& meanwhile) {
    const Exprs& axes = dot.tile.operands();
    const Distribution& distribution = thread_.plan.distribution;
    const bool holds = !held_.rows.empty();
    const int64_t unrolled = std::gcd(lengthOf(dot.k), mostUnrolled);
    const bool copiesLate =
        holds && lengthOf(dot.k) == mostUnrolled && distribution.countOf(axes) >= sumsOfRoomyThread;
    if (!copiesLate) meanwhile();
    const Expr left = stagedLeft(dot);
    thread_.write(dot.tile,
                  evaluate(thread_, thread_.atElements(where(dot.accumulate, dot.tile, 0), axes)));

    // An operand that lies along K is loaded sixteen bytes of it at a time.
    const bool byK = holds && dot.right.operand(0) == dot.k;
    const int64_t run = byK ? 1 : std::gcd(unrolled, bufferAlignment / bytesOf(dot.tile.type()));
    const Expr chunk = axis(-3, dot.k.extent() / unrolled);
    const auto loadRun = [&](int64_t first) {
      std::vector<Factors> loaded(run);
      for (const int side : {0, 1}) {
        const Expr operand = thread_.lowered(side == 0 ? left : dot.right);
        Exprs elements;
        for (const Exprs& line : distribution.elements({axes[side]})) {
          for (int64_t k = first; k < first + run; ++k) {
            elements.push_back(
                substitute(operand, {axes[side], dot.k}, {line[0], chunk * unrolled + k}));
          }
        }
        const Values values = evaluate(thread_, elements);
        for (size_t next = 0; next < values.size(); ++next) {
          Factors& factors = loaded[next % run];
          (side == 0 ? factors.rows : factors.columns).push_back(values[next]);
        }
      }
      return loaded;
    };
    f_.loop(evaluate(thread_, chunk.extent()), [&](Value counter) {
      thread_.bind(chunk, counter);
      Values sums = thread_.read(dot.tile);
      std::vector<Factors> loaded;
      for (int64_t k = 0; k < unrolled; ++k) {
        if (k % run == 0) loaded = loadRun(k);
        if (holds && k == 0) addHeldProducts(sums);
        if (copiesLate && k == kOfCopies) meanwhile();
        if (!holds || k + 1 < unrolled) addProducts(sums, loaded[k % run]);
      }
      for (size_t row = 0; row < held_.rows.size(); ++row)
        f_.write(held_.rows[row], loaded.back().rows[row]);
      for (size_t column = 0; column < held_.columns.size(); ++column)
        f_.write(held_.columns[column], loaded.back().columns[column]);
      thread_.write(dot.tile, sums);
    });
  }

  Thread& thread_;
  ir::Function& f_;
  Expr longSums_;  ///< The tile of a Float32 GEMM whose steps are not waited for one by one
  Factors held_;   ///< Slots, if that GEMM puts off its last k; zeros while none is due
};

}  // namespace

std::unique_ptr<MmaLowering> createMultiplyAdds(Thread& thread) {
  return std::make_unique<MultiplyAdds>(thread);
}

}  // namespace smalti::internal::codegen
