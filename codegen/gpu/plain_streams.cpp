#include "codegen/gpu/plain_streams.h"

#include <numeric>

#include "codegen/gpu/evaluate.h"
#include "codegen/tile/analysis.h"
#include "ops/expr_walk.h"

namespace smalti::codegen {
namespace {

void addWrites(Thread& thread, int memory, const Staging& staging, const Exprs& axes,
               const Expr& value, const Distribution& distribution, std::vector<Write>& writes) {
  const Exprs offsets = thread.atElements(staging.offsetOf(axes[0], axes[1]), axes, distribution);
  const Exprs values = thread.atElements(value, axes, distribution);
  const Expr owner = distribution.ownerOf(axes);
  for (size_t element = 0; element < values.size(); ++element) {
    writes.push_back({memory, offsets[element], values[element], owner});
  }
}

ir::Value addProduct(ir::Function& f, ir::Value sum, ir::Value left, ir::Value right) {
  return sum.type().isFloat() ? f.intrinsic("llvm.fmuladd", {left, right, sum}, {sum.type()})
                              : f.add(sum, f.multiply(left, right));
}

}  // namespace

void fillStages(Thread& thread, const std::vector<int>& streams) {
  std::vector<Write> writes;
  for (const int position : streams) {
    const Stream& stream = thread.program.streams[position];
    Distribution filling{thread.plan.distribution.thread};
    filling.spreadInRuns(stream.tile.operands());
    addWrites(thread, thread.memoryOfStream(position), thread.plan.streams[position],
              stream.tile.operands(), elementOf(stream), filling, writes);
  }
  store(thread, writes, [&] { thread.syncTeam(); });
  thread.ptx.fenceAsyncProxy();
  thread.syncTeam();
}

void lowerDotToMultiplyAdds(Thread& thread, const Dot& dot) {
  const Exprs& axes = dot.tile.operands();
  Expr left = dot.left;
  if (!streamOf(thread.program, left)) {
    const Staging staging = stagingOfLeft(dot, thread.plan);
    thread.memories[thread.exchangeMemory()].type = staging.type;
    std::vector<Write> writes;
    addWrites(thread, thread.exchangeMemory(), staging, {axes[0], dot.depth}, left,
              thread.plan.distribution, writes);
    store(thread, writes, [&] { thread.syncTeam(); });
    thread.syncTeam();
    left = load(thread.exchangeMemory(), staging.type, {staging.offsetOf(axes[0], dot.depth)});
  }
  thread.write(dot.tile,
               evaluate(thread, thread.atElements(where(dot.accumulate, dot.tile, 0), axes)));

  // Sixteen bytes of depth at a time, which makes the loads vectors.
  const int64_t unrolled = std::gcd(lengthOf(dot.depth), 16);
  const int64_t run = std::gcd(unrolled, bufferAlignment / bytesOf(dot.tile.type()));
  const Expr chunk = axis(-3, dot.depth.extent() / unrolled);
  // By line, then by depth.
  const auto valuesOf = [&](const Expr& operand, const Expr& lines, int64_t first) {
    Exprs elements;
    for (const Exprs& line : thread.plan.distribution.elements({lines})) {
      for (int64_t step = first; step < first + run; ++step) {
        elements.push_back(substitute(thread.lowered(operand), {lines, dot.depth},
                                      {line[0], chunk * unrolled + step}));
      }
    }
    return evaluate(thread, elements);
  };
  thread.f.loop(evaluate(thread, chunk.extent()), [&](ir::Value counter) {
    thread.bind(chunk, counter);
    ir::Values sums = thread.read(dot.tile);
    for (int64_t first = 0; first < unrolled; first += run) {
      const ir::Values rows = valuesOf(left, axes[0], first);
      const ir::Values columns = valuesOf(dot.right, axes[1], first);
      const size_t width = columns.size() / run;
      for (int64_t step = 0; step < run; ++step) {
        for (size_t index = 0; index < sums.size(); ++index) {
          sums[index] = addProduct(thread.f, sums[index], rows[index / width * run + step],
                                   columns[index % width * run + step]);
        }
      }
    }
    thread.write(dot.tile, sums);
  });
}

}  // namespace smalti::codegen
