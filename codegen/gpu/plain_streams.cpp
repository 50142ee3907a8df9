#include "codegen/gpu/plain_streams.h"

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

}  // namespace

void fillStages(Thread& thread, const std::vector<int>& streams) {
  std::vector<Write> writes;
  bool forMatrixUnit = false;
  for (const int position : streams) {
    const Stream& stream = thread.program.streams[position];
    Distribution filling{thread.plan.distribution.thread};
    filling.spreadInRuns(stream.tile.operands());
    addWrites(thread, thread.memoryOfStream(position), thread.plan.streams[position],
              stream.tile.operands(), elementOf(stream), filling, writes);
    forMatrixUnit |= usesMatrixUnit(thread.target, stream.type);
  }
  store(thread, writes, [&] { thread.syncTeam(); });
  if (forMatrixUnit) thread.ptx.fenceAsyncProxy();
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
  const auto update = [&](const Expr& value) {
    thread.write(dot.tile, evaluate(thread, thread.atElements(value, axes)));
  };
  update(where(dot.accumulate, dot.tile, 0));

  // Four steps of depth at a time, which makes the loads vectors.
  constexpr int unrolled = 4;
  const Expr chunk = axis(-3, dot.depth.extent() / unrolled);
  Expr sum = dot.tile;
  for (int step = 0; step < unrolled; ++step) {
    const auto at = [&](const Expr& operand) {
      return substitute(operand, {dot.depth}, {chunk * unrolled + step});
    };
    sum = multiplyAdd(at(left), at(dot.right), sum);
  }
  thread.f.loop(evaluate(thread, chunk.extent()), [&](ir::Value counter) {
    thread.bind(chunk, counter);
    update(sum);
  });
}

}  // namespace smalti::codegen
