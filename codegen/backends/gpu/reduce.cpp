#include "codegen/backends/gpu/evaluate.h"
#include "codegen/llvm/operations.h"
#include "ops/expr/expr_queries.h"

namespace smalti::internal::codegen {
namespace {

ir::Value combineAll(Thread& thread, const ReduceTile& reduce, std::span<const ir::Value> values) {
  if (values.size() == 1) return values[0];
  const ir::Value low = combineAll(thread, reduce, values.first(values.size() / 2));
  const ir::Value high = combineAll(thread, reduce, values.subspan(values.size() / 2));
  return ir::emitCombine(thread.f, reduce.combiner, reduce.tile.type(), low, high);
}

void combineAcrossWarps(Thread& thread, const ReduceTile& reduce, unsigned bits,
                        ir::Values& totals) {
  ir::Function& f = thread.f;
  const int threads = thread.program.config.warps * thread.target.warpThreads;
  const int bytes = std::max(bytesOf(reduce.tile.type()), 4);
  const ir::Value self = thread.indexInConsumer();
  const auto slot = [&](ir::Value first, int64_t distance) {
    const ir::Value offset = f.multiply(first, thread.word(bytes));
    return f.advance(
        thread.sharedPointer(f.add(thread.sharedAddress(thread.plan.exchange), offset)),
        distance * bytes);
  };
  thread.syncConsumer();
  for (int element = 0; element < totals.size(); ++element) {
    f.store(totals[element], slot(self, element * threads), bytes);
  }
  thread.syncConsumer();
  const ir::Value first = f.bitAnd(self, thread.word(~bits));
  for (int element = 0; element < totals.size(); ++element) {
    ir::Values parts;
    for (int other = 0; other < threads; ++other) {
      if ((other & ~bits) != 0) continue;
      parts.push_back(
          f.load(totals[element].type(), slot(first, element * threads + other), bytes));
    }
    totals[element] = combineAll(thread, reduce, parts);
  }
}

}  // namespace

void lowerReduce(Thread& thread, const ReduceTile& reduce) {
  const Distribution& distribution = thread.plan.distribution;
  const Exprs axes = joined({reduce.tile.operands(), reduce.over});
  const ir::Values values = evaluate(thread, thread.atElements(reduce.value, axes));

  const size_t length = distribution.countOf(reduce.over);
  ir::Values totals;
  for (size_t start = 0; start < values.size(); start += length) {
    totals.push_back(combineAll(thread, reduce, std::span(values).subspan(start, length)));
  }
  const unsigned bits = distribution.threadBitsOf(reduce.over);
  for (int bit = 1; bit < thread.target.shuffledLanes(); bit *= 2) {
    if ((bits & bit) == 0) continue;
    for (ir::Value& total : totals) {
      total = combineAll(thread, reduce, ir::Values{total, thread.vendor->exchange(total, bit)});
    }
  }
  // Without shuffles it takes two rounds, or each thread would read the whole block's totals.
  for (const unsigned round : {15U, ~15U}) {
    if (const unsigned warpBits = bits & round & -thread.target.shuffledLanes())
      combineAcrossWarps(thread, reduce, warpBits, totals);
  }
  thread.write(reduce.tile, totals);
}

}  // namespace smalti::internal::codegen
