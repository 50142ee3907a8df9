#include "codegen/backends/nvidia/tma.h"

#include <algorithm>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/tile/analysis.h"
#include "ops/expr/expr_walk.h"
#include "ops/expr/index_algebra.h"

namespace smalti::codegen {
namespace {

using ir::Value;

/// A stage, with the addresses of its barriers.
struct Slot : RingCursor::Place {
  Slot(Thread& thread, const StreamPlan& plan, RingCursor::Place place) : Place(place) {
    ir::Function& f = thread.f;
    full = f.add(thread.sharedAddress(plan.barriers), f.multiply(stage, thread.word(barrierBytes)));
    empty = f.add(full, thread.word(plan.stages * barrierBytes));
  }
  Value full, empty;
};

/// Where one copy starts, outermost first, and its im2col offsets.
std::pair<Exprs, Exprs> coordinatesOf(const Stream& stream, const Expr& row, const Expr& column) {
  if (const auto* box = std::get_if<Box>(&stream.source)) {
    Exprs origin = box->origin;
    origin[box->rowDimension] = origin[box->rowDimension] + row;
    origin.back() = origin.back() + column;
    return {origin, {}};
  }
  const auto& patches = std::get<Patches>(stream.source);
  Exprs origin = windowOrigin(patches, row);
  origin.push_back(patches.firstChannel + column);
  Exprs offsets;
  for (int index = 0; index < patches.windows.size(); ++index) {
    offsets.push_back(patches.taps[index] * patches.windows[index].dilation);
  }
  return {origin, offsets};
}

ir::Values innermostFirst(Thread& thread, Exprs values) {
  std::reverse(values.begin(), values.end());
  return evaluate(thread, values);
}

void copyTile(Thread& thread, const Stream& stream, const StreamPlan& plan, const Slot& slot) {
  ir::Function& f = thread.f;
  thread.ptx.arriveExpecting(slot.full, plan.rows * plan.columns * bytesOf(plan.type));
  const Expr row = plan.sharers == 1 ? 0 : thread.program.rank * (plan.rows / plan.sharers);
  const Value stage = f.add(thread.sharedAddress(plan.start),
                            f.multiply(slot.stage, thread.word(plan.stageBytes())));
  for (int64_t panel = 0; panel * plan.panelColumns() < plan.columns; ++panel) {
    const auto [origin, offsets] = coordinatesOf(stream, row, panel * plan.panelColumns());
    const Value within = evaluate(thread, row * plan.swizzleBytes + panel * plan.panelBytes());
    thread.ptx.copyTensor(f.add(stage, f.convert(within, stage.type())),
                          thread.tensorMaps[plan.copier], innermostFirst(thread, origin),
                          innermostFirst(thread, offsets), slot.full,
                          plan.sharers == 1 ? 0 : (1 << plan.sharers) - 1);
  }
}

/// A block with one task starts while the kernel before it runs. That is the time to bring the
/// weights that its stages cannot hold as far as the L2 cache.
void prefetchLaterTiles(Thread& thread, const Stream& stream, const StreamPlan& plan) {
  // A stream that is longer than its weights goes round them, and has soon fetched them all.
  if (isTrue(stream.step.extent() * plan.rows * plan.columns >
             product(viewOf(stream)->extents) * 2))
    return;
  const Value steps = evaluate(thread, stream.step.extent());
  thread.f.loop(
      ir::constantLike(steps, plan.stages), steps, ir::constantLike(steps, 1), [&](Value step) {
        thread.bind(stream.step, step);
        thread.ptx.prefetchTensor(thread.tensorMaps[plan.copier],
                                  innermostFirst(thread, coordinatesOf(stream, 0, 0).first));
      });
}

bool isReadByThreads(const Program& program, const Stream& stream) {
  bool read = false;
  forEachStatement(program.body, [&](const Statement& statement) {
    const bool isDot = std::holds_alternative<Dot>(statement.kind());
    for (const Expr& root : expressionsOf(statement)) {
      if (isDot && root == stream.tile) continue;
      for (const Expr& tile : collect(root, Op::Variable)) read |= tile.id() == stream.tile.id();
    }
  });
  return read;
}

}  // namespace

TensorMap tensorMapOf(const Stream& stream, const StreamPlan& plan) {
  TensorMap map{*viewOf(stream), stream.type, plan.swizzleBytes};
  View& view = map.view;
  // A dimension of one element has no stride to speak of, but the encoder checks it all the same.
  for (int dimension = 0; dimension + 1 < view.extents.size(); ++dimension) {
    if (view.extents[dimension].integer() == 1) view.strides[dimension] = bufferAlignment;
  }
  const int rows = static_cast<int>(plan.rows / plan.sharers);
  const int columns = static_cast<int>(plan.panelColumns());
  if (const auto* box = std::get_if<Box>(&stream.source)) {
    map.box.assign(view.extents.size(), 1);
    map.box[box->rowDimension] = rows;
    map.box.back() = columns;
    return map;
  }
  map.box = {rows, columns};
  for (const Window& window : std::get<Patches>(stream.source).windows) {
    const Expr last = (window.output.extent() - 1) * window.stride - window.padding;
    map.lowerCorner.push_back(-window.padding);
    map.upperCorner.push_back(last - (window.input.extent() - 1));
    map.windowStrides.push_back(static_cast<int>(window.stride));
  }
  return map;
}

void initialiseBarriers(Thread& thread) {
  const BlockPlan& plan = thread.plan;
  const Crew& crew = thread.program.crew;
  if (plan.copiers == 0 && plan.clusterBarrier < 0) return;
  const auto inOneLaneOf = [&](int warp, const std::function<void()>& body) {
    thread.f.ifThen(thread.f.equal(thread.warp, thread.word(warp)), [&] {
      thread.f.ifThen(thread.ptx.elect(), [&] {
        body();
        thread.ptx.publishBarriers();
      });
    });
  };
  for (const StreamPlan& stream : plan.streams) {
    if (stream.copier < 0) continue;
    inOneLaneOf(plan.crewWarps + stream.copier, [&] {
      thread.ptx.prefetchTensorMap(thread.tensorMaps[stream.copier]);
      for (int stage = 0; stage < stream.stages; ++stage) {
        const Slot slot(thread, stream, {thread.word(stage)});
        thread.ptx.initialiseBarrier(slot.full, 1);
        thread.ptx.initialiseBarrier(slot.empty, crew.warps * stream.sharers);
      }
    });
  }
  if (plan.clusterBarrier >= 0) {
    inOneLaneOf(
        0, [&] { thread.ptx.initialiseBarrier(thread.sharedAddress(plan.clusterBarrier), 1); });
  }
  thread.ptx.barrier(thread.word(0), plan.warps * thread.target.warpThreads);
  if (crew.cluster > 1) {
    thread.ptx.arriveAtClusterBarrier();
    thread.ptx.waitAtClusterBarrier();
  }
}

void produce(Thread& thread, int position, const TaskLoop& forEachTask) {
  ir::Function& f = thread.f;
  const Stream& stream = thread.program.streams[position];
  const StreamPlan& plan = thread.plan.streams[position];
  f.ifThen(thread.ptx.elect(), [&] {
    RingCursor cursor(thread, plan.stages, thread.word(0));
    const auto nextFreeSlot = [&] {
      const Slot slot(thread, plan, cursor.take());
      // The phase before a barrier's first counts as complete, so the first round does not wait.
      thread.ptx.waitForPhase(slot.empty, f.bitXor(slot.parity, thread.word(1)));
      return slot;
    };
    const bool constant = thread.program.buffers[viewOf(stream)->buffer].constant;
    if (!constant) thread.ptx.waitForPredecessor();
    forEachTask([&] {
      if (constant && !thread.program.crew.persistent &&
          std::holds_alternative<Box>(stream.source)) {
        prefetchLaterTiles(thread, stream, plan);
      }
      f.loop(evaluate(thread, stream.step.extent()), [&](Value step) {
        thread.bind(stream.step, step);
        copyTile(thread, stream, plan, nextFreeSlot());
      });
    });
    // The block must outlive the arrivals that its peers have yet to send it.
    if (plan.sharers > 1) f.loop(thread.word(plan.stages), [&](Value) { nextFreeSlot(); });
  });
}

void waitForTile(Thread& thread, int stream, RingCursor::Place place) {
  const Slot slot(thread, thread.plan.streams[stream], place);
  thread.ptx.waitForPhase(slot.full, slot.parity);
}

void releaseTile(Thread& thread, int stream, RingCursor::Place place) {
  const StreamPlan& plan = thread.plan.streams[stream];
  const Slot slot(thread, plan, place);
  if (isReadByThreads(thread.program, thread.program.streams[stream])) thread.ptx.syncWarp();
  const Value sends = thread.f.less(thread.lane, thread.word(plan.sharers));
  if (plan.sharers == 1) return thread.ptx.arrive(slot.empty, sends);
  const Value peer = thread.f.remainder(thread.lane, thread.word(plan.sharers));
  thread.ptx.arriveInCluster(thread.ptx.addressInBlock(slot.empty, peer), sends);
}

}  // namespace smalti::codegen
