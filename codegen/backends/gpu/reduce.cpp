#include <ranges>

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
        thread.sharedPointer(f.add(f.read(thread.memories[thread.exchangeMemory()].base), offset)),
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

/// In the lanes that have `bit` set.
void swapHalves(Thread& thread, ir::Values& values, int bit) {
  ir::Function& f = thread.f;
  const ir::Value swaps = f.notEqual(f.bitAnd(thread.lane, thread.word(bit)), thread.word(0));
  const ir::Values before = values;
  for (size_t n = 0; n < values.size(); ++n)
    values[n] = f.select(swaps, before[(n + values.size() / 2) % values.size()], before[n]);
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
  const int lanes = thread.target.shuffledLanes();
  const int64_t fewest = totalsExchangedBy(reduce, distribution, thread.target);
  std::vector<int> dividing;
  for (int bit = 1; bit < lanes; bit *= 2) {
    if ((bits & bit) == 0) continue;
    ir::Values sent = totals;
    if (std::ssize(totals) > fewest) {
      swapHalves(thread, totals, dividing.emplace_back(bit));
      sent.assign(totals.begin() + std::ssize(totals) / 2, totals.end());
      totals.resize(sent.size());
    }
    for (size_t n = 0; n < totals.size(); ++n)
      totals[n] =
          combineAll(thread, reduce, ir::Values{totals[n], thread.vendor->exchange(sent[n], bit)});
  }
  // Without shuffles it takes two rounds, or each thread would read the whole block's totals.
  for (const unsigned round : {15U, ~15U}) {
    if (const unsigned warpBits = bits & round & -lanes)
      combineAcrossWarps(thread, reduce, warpBits, totals);
  }
  for (const int bit : dividing | std::views::reverse) {
    for (const ir::Value own : ir::Values(totals))
      totals.push_back(thread.vendor->exchange(own, bit));
    swapHalves(thread, totals, bit);
  }
  thread.write(reduce.tile, totals);
}

}  // namespace smalti::internal::codegen
