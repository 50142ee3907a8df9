#include "codegen/backends/nvidia/tma.h"

#include <algorithm>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/tile/analysis.h"
#include "ops/expr/expr_walk.h"
#include "ops/expr/index_algebra.h"

namespace smalti::internal::codegen {
namespace {

using ir::Value;

/// A stage, with the addresses of its barriers.
struct Slot : RingCursor::Place {
  Slot(Thread& thread, const PipelinePlan& plan, RingCursor::Place place) : Place(place) {
    ir::Function& f = thread.f;
    full = f.add(thread.sharedAddress(plan.barriers), f.multiply(stage, thread.word(barrierBytes)));
    empty = f.add(full, thread.word(plan.stages * barrierBytes));
  }
  Value full, empty;
};

/// Where one copy starts, outermost first, and its im2col offsets.
std::pair<Exprs, Exprs> coordinatesOf(const Pipeline& pipeline, const Expr& row,
                                      const Expr& column) {
  if (const auto* box = std::get_if<Box>(&pipeline.source)) {
    Exprs origin = box->origin;
    origin[box->rowDimension] = origin[box->rowDimension] + row;
    origin.back() = origin.back() + column;
    return {origin, {}};
  }
  const auto& patches = std::get<Patches>(pipeline.source);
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

void copyTile(Thread& thread, const Pipeline& pipeline, const PipelinePlan& plan,
              const Slot& slot) {
  ir::Function& f = thread.f;
  thread.ptx.arriveExpecting(slot.full, plan.rows * plan.columns * bytesOf(plan.type));
  const Expr row = plan.sharers == 1 ? 0 : thread.program.rank * (plan.rows / plan.sharers);
  const Value stage = f.add(thread.sharedAddress(plan.start),
                            f.multiply(slot.stage, thread.word(plan.stageBytes())));
  for (int64_t panel = 0; panel * plan.panelColumns() < plan.columns; ++panel) {
    const auto [origin, offsets] = coordinatesOf(pipeline, row, panel * plan.panelColumns());
    const Value within = evaluate(thread, row * plan.swizzleBytes + panel * plan.panelBytes());
    thread.ptx.copyTensor(f.add(stage, f.convert(within, stage.type())),
                          thread.tensorMaps[plan.copier], innermostFirst(thread, origin),
                          innermostFirst(thread, offsets), slot.full,
                          plan.sharers == 1 ? 0 : (1 << plan.sharers) - 1);
  }
}

/// A block with one task starts while the kernel before it runs. That is the time to bring the
/// weights that its stages cannot hold as far as the L2 cache.
void prefetchLaterTiles(Thread& thread, const Pipeline& pipeline, const PipelinePlan& plan) {
  // A pipeline that is longer than its weights goes round them, and has soon fetched them all.
  if (isTrue(pipeline.step.extent() * plan.rows * plan.columns >
             product(viewOf(pipeline)->extents) * 2))
    return;
  const Value steps = evaluate(thread, pipeline.step.extent());
  thread.f.loop(
      ir::constantLike(steps, plan.stages), steps, ir::constantLike(steps, 1), [&](Value step) {
        thread.bind(pipeline.step, step);
        thread.ptx.prefetchTensor(thread.tensorMaps[plan.copier],
                                  innermostFirst(thread, coordinatesOf(pipeline, 0, 0).first));
      });
}

bool isReadByThreads(const Program& program, const Pipeline& pipeline) {
  bool read = false;
  forEachStatement(program.body, [&](const Statement& statement) {
    const bool isDot = std::holds_alternative<Dot>(statement.kind());
    for (const Expr& root : expressionsOf(statement)) {
      if (isDot && root == pipeline.tile) continue;
      for (const Expr& tile : collect(root, Op::Variable)) read |= tile.id() == pipeline.tile.id();
    }
  });
  return read;
}

}  // namespace

TensorMap tensorMapOf(const Pipeline& pipeline, const PipelinePlan& plan) {
  TensorMap map{*viewOf(pipeline), pipeline.type, plan.swizzleBytes};
  View& view = map.view;
  // A dimension of one element has no stride to speak of, but the encoder checks it all the same.
  for (int dimension = 0; dimension + 1 < view.extents.size(); ++dimension) {
    if (view.extents[dimension].integer() == 1) view.strides[dimension] = bufferAlignment;
  }
  const int rows = static_cast<int>(plan.rows / plan.sharers);
  const int columns = static_cast<int>(plan.panelColumns());
  if (const auto* box = std::get_if<Box>(&pipeline.source)) {
    map.box.assign(view.extents.size(), 1);
    map.box[box->rowDimension] = rows;
    map.box.back() = columns;
    return map;
  }
  map.box = {rows, columns};
  for (const Window& window : std::get<Patches>(pipeline.source).windows) {
    const Expr last = (window.output.extent() - 1) * window.stride - window.padding;
    map.lowerCorner.push_back(-window.padding);
    map.upperCorner.push_back(last - (window.input.extent() - 1));
    map.windowStrides.push_back(static_cast<int>(window.stride));
  }
  return map;
}

void initialiseBarriers(Thread& thread) {
  const BlockPlan& plan = thread.plan;
  const BlockConfig& config = thread.program.config;
  if (plan.copiers == 0 && plan.clusterBarrier < 0) return;
  const auto inOneLaneOf = [&](int warp, const std::function<void()>& body) {
    thread.f.ifThen(thread.f.equal(thread.warp, thread.word(warp)), [&] {
      thread.f.ifThen(thread.ptx.elect(), [&] {
        body();
        thread.ptx.publishBarriers();
      });
    });
  };
  for (const PipelinePlan& pipeline : plan.pipelines) {
    if (pipeline.copier < 0) continue;
    inOneLaneOf(plan.consumerWarps + pipeline.copier, [&] {
      thread.ptx.prefetchTensorMap(thread.tensorMaps[pipeline.copier]);
      for (int stage = 0; stage < pipeline.stages; ++stage) {
        const Slot slot(thread, pipeline, {thread.word(stage)});
        thread.ptx.initialiseBarrier(slot.full, 1);
        thread.ptx.initialiseBarrier(slot.empty, config.warps * pipeline.sharers);
      }
    });
  }
  if (plan.clusterBarrier >= 0) {
    inOneLaneOf(
        0, [&] { thread.ptx.initialiseBarrier(thread.sharedAddress(plan.clusterBarrier), 1); });
  }
  thread.ptx.barrier(thread.word(0), plan.warps * thread.target.warpThreads);
  if (config.cluster > 1) {
    thread.ptx.arriveAtClusterBarrier();
    thread.ptx.waitAtClusterBarrier();
  }
}

void produce(Thread& thread, int position, const TaskLoop& forEachTask) {
  ir::Function& f = thread.f;
  const Pipeline& pipeline = thread.program.pipelines[position];
  const PipelinePlan& plan = thread.plan.pipelines[position];
  f.ifThen(thread.ptx.elect(), [&] {
    RingCursor cursor(thread, plan.stages, thread.word(0));
    const auto nextFreeSlot = [&] {
      const Slot slot(thread, plan, cursor.take());
      // The phase before a barrier's first counts as complete, so the first round does not wait.
      thread.ptx.waitForPhase(slot.empty, f.bitXor(slot.parity, thread.word(1)));
      return slot;
    };
    const bool constant = thread.program.buffers[viewOf(pipeline)->buffer].constant;
    if (!constant) thread.ptx.waitForPredecessor();
    forEachTask([&] {
      if (constant && !thread.program.config.persistent &&
          std::holds_alternative<Box>(pipeline.source)) {
        prefetchLaterTiles(thread, pipeline, plan);
      }
      f.loop(evaluate(thread, pipeline.step.extent()), [&](Value step) {
        thread.bind(pipeline.step, step);
        copyTile(thread, pipeline, plan, nextFreeSlot());
      });
    });
    // The block must outlive the arrivals that its peers have yet to send it.
    if (plan.sharers > 1) f.loop(thread.word(plan.stages), [&](Value) { nextFreeSlot(); });
  });
}

void waitForTile(Thread& thread, int pipeline, RingCursor::Place place) {
  const Slot slot(thread, thread.plan.pipelines[pipeline], place);
  thread.ptx.waitForPhase(slot.full, slot.parity);
}

void releaseTile(Thread& thread, int pipeline, RingCursor::Place place) {
  const PipelinePlan& plan = thread.plan.pipelines[pipeline];
  const Slot slot(thread, plan, place);
  if (isReadByThreads(thread.program, thread.program.pipelines[pipeline])) thread.ptx.syncWarp();
  const Value sends = thread.f.less(thread.lane, thread.word(plan.sharers));
  if (plan.sharers == 1) return thread.ptx.arrive(slot.empty, sends);
  const Value peer = thread.f.remainder(thread.lane, thread.word(plan.sharers));
  thread.ptx.arriveInCluster(thread.ptx.addressInBlock(slot.empty, peer), sends);
}

}  // namespace smalti::internal::codegen
