#include "codegen/backends/gpu/multiply_adds.h"

#include <numeric>
#include <utility>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/backends/gpu/plain_pipelines.h"
#include "codegen/tile/analysis.h"
#include "ops/expr/expr_walk.h"

namespace smalti::internal::codegen {
namespace {

using ir::Value;
using ir::Values;

/// Twice as many depths in a row were 2 to 18% slower on an H100.
constexpr int64_t mostUnrolled = 16;
/// With this many sums, a thread has registers to spare for starting copies between multiply-adds.
constexpr size_t sumsOfRoomyThread = 128;
constexpr int64_t depthOfCopies = 4;

/// A program's one Dot, if it adds to Float32 sums that stay in flight from step to step.
const Dot* longProductOf(const Program& program, const Target& target) {
  std::vector<const Dot*> dots;
  bool overlaps = false;
  forEachStatement(program.body, [&](const Statement& statement) {
    if (const auto* dot = std::get_if<Dot>(&statement.kind())) dots.push_back(dot);
    if (const auto* wait = std::get_if<WaitForDots>(&statement.kind()))
      overlaps |= wait->pending > 0;
  });
  if (dots.size() != 1 || !overlaps) return nullptr;
  const Dot& dot = *dots[0];
  const bool suits = dot.tile.type() == ElementType::Float32 && isTrue(dot.accumulate) &&
                     !usesMma(target, pipelineOf(program, dot.right)->type);
  return suits ? &dot : nullptr;
}

}  // namespace

MultiplyAdds::MultiplyAdds(Thread& thread) : thread_(thread), f_(thread.f) {
  const Dot* dot = longProductOf(thread.program, thread.target);
  if (dot == nullptr) return;
  longSums_ = dot->tile;
  if (!wantsLeftByDepth(*dot, thread.program, thread.target)) return;
  const auto slotsFor = [&](const Expr& lines) {
    Values slots(thread.plan.distribution.countOf({lines}));
    for (Value& slot : slots) slot = f_.allocate(ir::zero(f_.module().real(ElementType::Float32)));
    return slots;
  };
  held_ = {slotsFor(dot->tile.operand(0)), slotsFor(dot->tile.operand(1))};
}

Expr MultiplyAdds::stagedLeft(const Dot& dot) {
  if (pipelineOf(thread_.program, dot.left)) return dot.left;
  const Staging staging = stagingOfLeft(dot, thread_.plan);
  const Expr& row = dot.tile.operand(0);
  const int memory = thread_.exchangeMemory();
  thread_.memories[memory].type = staging.type;
  std::vector<Write> writes;
  addWrites(thread_, memory, staging, {row, dot.depth}, dot.left, thread_.plan.distribution,
            writes);
  store(thread_, writes, [&] { thread_.syncConsumer(); });
  thread_.syncConsumer();
  return load(memory, staging.type, {staging.offsetOf(row, dot.depth)});
}

/// To and fro, so that each multiply-add shares an operand with the one before.
void MultiplyAdds::addProducts(Values& sums, const Factors& factors) {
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

void MultiplyAdds::addHeldProducts(Values& sums) {
  Factors factors = held_;
  for (Values* side : {&factors.rows, &factors.columns}) {
    for (Value& slot : *side) {
      const Value value = f_.read(slot);
      f_.write(std::exchange(slot, value), ir::zero(value.type()));
    }
  }
  addProducts(sums, factors);
}

void MultiplyAdds::start(const Dot& dot, const std::function<void()>& meanwhile) {
  const Exprs& axes = dot.tile.operands();
  const Distribution& distribution = thread_.plan.distribution;
  const bool holds = !held_.rows.empty();
  const int64_t unrolled = std::gcd(lengthOf(dot.depth), mostUnrolled);
  const bool copiesLate = holds && lengthOf(dot.depth) == mostUnrolled &&
                          distribution.countOf(axes) >= sumsOfRoomyThread;
  if (!copiesLate) meanwhile();
  const Expr left = stagedLeft(dot);
  thread_.write(dot.tile,
                evaluate(thread_, thread_.atElements(where(dot.accumulate, dot.tile, 0), axes)));

  // An operand that lies along the depth is loaded sixteen bytes of it at a time.
  const bool byDepth = holds && dot.right.operand(0) == dot.depth;
  const int64_t run = byDepth ? 1 : std::gcd(unrolled, bufferAlignment / bytesOf(dot.tile.type()));
  const Expr chunk = axis(-3, dot.depth.extent() / unrolled);
  const auto loadRun = [&](int64_t first) {
    std::vector<Factors> loaded(run);
    for (const int side : {0, 1}) {
      const Expr operand = thread_.lowered(side == 0 ? left : dot.right);
      Exprs elements;
      for (const Exprs& line : distribution.elements({axes[side]})) {
        for (int64_t depth = first; depth < first + run; ++depth) {
          elements.push_back(
              substitute(operand, {axes[side], dot.depth}, {line[0], chunk * unrolled + depth}));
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
    for (int64_t depth = 0; depth < unrolled; ++depth) {
      if (depth % run == 0) loaded = loadRun(depth);
      if (holds && depth == 0) addHeldProducts(sums);
      if (copiesLate && depth == depthOfCopies) meanwhile();
      if (!holds || depth + 1 < unrolled) addProducts(sums, loaded[depth % run]);
    }
    for (size_t row = 0; row < held_.rows.size(); ++row)
      f_.write(held_.rows[row], loaded.back().rows[row]);
    for (size_t column = 0; column < held_.columns.size(); ++column)
      f_.write(held_.columns[column], loaded.back().columns[column]);
    thread_.write(dot.tile, sums);
  });
}

void MultiplyAdds::finish() {
  if (!longSums_.defined()) return;
  Values sums = thread_.read(longSums_);
  if (!held_.rows.empty()) addHeldProducts(sums);
  // Adding zero moves them to other registers. A vector store would otherwise tie each sum to the
  // register bank of the operand that it meets in every multiply-add.
  for (Value& sum : sums) sum = f_.add(sum, ir::zero(sum.type()));
  thread_.write(longSums_, sums);
}

}  // namespace smalti::internal::codegen
