#include "codegen/backends/nvidia/tma.h"

#include <algorithm>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/backends/gpu/lower_block.h"
#include "codegen/backends/gpu/ring.h"
#include "codegen/backends/nvidia/ptx.h"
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

Value tensorMapOf(Thread& thread, const PipelinePlan& plan) {
  return thread.f.parameter(thread.f.parameterCount() - thread.plan.producers + plan.producer);
}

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

void copyTile(Thread& thread, int position, const Slot& slot) {
  ir::Function& f = thread.f;
  Ptx ptx(f);
  const Pipeline& pipeline = thread.program.pipelines[position];
  const PipelinePlan& plan = thread.plan.pipelines[position];
  ptx.arriveExpecting(slot.full, plan.rows * plan.columns * bytesOf(plan.type));
  const Expr row = plan.multicast == 1 ? 0 : thread.program.rank * (plan.rows / plan.multicast);
  const Value stage = thread.stageAddress(position, slot.stage);
  for (int64_t panel = 0; panel * plan.panelColumns() < plan.columns; ++panel) {
    const auto [origin, offsets] = coordinatesOf(pipeline, row, panel * plan.panelColumns());
    const Value within = evaluate(thread, row * plan.swizzleBytes + panel * plan.panelBytes());
    ptx.copyTensor(f.add(stage, f.convert(within, stage.type())), tensorMapOf(thread, plan),
                   innermostFirst(thread, origin), innermostFirst(thread, offsets), slot.full,
                   plan.multicast == 1 ? 0 : (1 << plan.multicast) - 1);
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
        Ptx(thread.f).prefetchTensor(tensorMapOf(thread, plan),
                                     innermostFirst(thread, coordinatesOf(pipeline, 0, 0).first));
      });
}

void produce(Thread& thread, int position) {
  ir::Function& f = thread.f;
  Ptx ptx(f);
  const Pipeline& pipeline = thread.program.pipelines[position];
  const PipelinePlan& plan = thread.plan.pipelines[position];
  f.ifThen(ptx.elect(), [&] {
    RingCursor cursor(thread, plan.stages, thread.word(0));
    const auto nextFreeSlot = [&] {
      const Slot slot(thread, plan, cursor.take());
      // The phase before a barrier's first counts as complete, so the first round does not wait.
      ptx.waitForPhase(slot.empty, f.bitXor(slot.parity, thread.word(1)));
      return slot;
    };
    const bool constant = thread.program.buffers[viewOf(pipeline)->buffer].constant;
    if (!constant && thread.target.dependentLaunch) ptx.waitForPredecessor();
    forEachTask(thread, thread.word(0), 1, [&](Value) {
      if (constant && !thread.program.config.persistent &&
          std::holds_alternative<Box>(pipeline.source)) {
        prefetchLaterTiles(thread, pipeline, plan);
      }
      f.loop(evaluate(thread, pipeline.step.extent()), [&](Value step) {
        thread.bind(pipeline.step, step);
        copyTile(thread, position, nextFreeSlot());
      });
    });
    // The block must outlive the arrivals that its peers have yet to send it.
    if (plan.multicast > 1) f.loop(thread.word(plan.stages), [&](Value) { nextFreeSlot(); });
  });
}

/// Whether the consumer's own loads read a pipeline's tiles, and not only wgmma.
bool isReadByThreads(const Thread& thread, const Pipeline& pipeline) {
  if (mmaKindOf(thread.program, thread.target, pipeline.type) != MmaKind::Warpgroup) return true;
  bool read = false;
  forEachStatement(thread.program.body, [&](const Statement& statement) {
    const bool isDot = std::holds_alternative<Dot>(statement.kind());
    for (const Expr& root : expressionsOf(statement)) {
      if (isDot && root == pipeline.tile) continue;
      for (const Expr& tile : collect(root, Op::Variable)) read |= tile.id() == pipeline.tile.id();
    }
  });
  return read;
}

class TmaCopies : public CopyLowering {
 public:
  TmaCopies(Thread& thread, std::span<PipelineState> states)
      : thread_(thread), ptx_(thread.f), states_(states) {}

  void advance(const std::vector<int>& pipelines) override {
    for (const int pipeline : pipelines) {
      const RingCursor::Place place = states_[pipeline].taken.take();
      thread_.pointAt(pipeline, place.stage);
      const Slot slot(thread_, thread_.plan.pipelines[pipeline], place);
      ptx_.waitForPhase(slot.full, slot.parity);
    }
  }

  /// Each warp tells every block whose producer writes to the stage.
  void release(int pipeline) override {
    const PipelinePlan& plan = thread_.plan.pipelines[pipeline];
    const Slot slot(thread_, plan, states_[pipeline].released.take());
    if (isReadByThreads(thread_, thread_.program.pipelines[pipeline])) ptx_.syncWarp();
    const Value sends = thread_.f.less(thread_.lane, thread_.word(plan.multicast));
    if (plan.multicast == 1) return ptx_.arrive(slot.empty, sends);
    const Value peer = thread_.f.remainder(thread_.lane, thread_.word(plan.multicast));
    ptx_.arriveInCluster(ptx_.addressInBlock(slot.empty, peer), sends);
  }

 private:
  Thread& thread_;
  Ptx ptx_;
  std::span<PipelineState> states_;
};

}  // namespace

void initialiseBarriers(Thread& thread) {
  const BlockPlan& plan = thread.plan;
  const BlockConfig& config = thread.program.config;
  if (plan.producers == 0 && plan.clusterBarrier < 0) return;
  Ptx ptx(thread.f);
  const auto inOneLaneOf = [&](int warp, const std::function<void()>& body) {
    thread.f.ifThen(thread.f.equal(thread.warp, thread.word(warp)), [&] {
      thread.f.ifThen(ptx.elect(), [&] {
        body();
        ptx.publishBarriers();
      });
    });
  };
  for (const PipelinePlan& pipeline : plan.pipelines) {
    if (pipeline.fetch != Fetch::Tma) continue;
    inOneLaneOf(plan.consumerWarps + pipeline.producer, [&] {
      ptx.prefetchTensorMap(tensorMapOf(thread, pipeline));
      for (int stage = 0; stage < pipeline.stages; ++stage) {
        const Slot slot(thread, pipeline, {thread.word(stage)});
        ptx.initialiseBarrier(slot.full, 1);
        ptx.initialiseBarrier(slot.empty, config.warps * pipeline.multicast);
      }
    });
  }
  if (plan.clusterBarrier >= 0) {
    inOneLaneOf(0, [&] { ptx.initialiseBarrier(thread.sharedAddress(plan.clusterBarrier), 1); });
  }
  ptx.barrier(thread.word(0), plan.warps * thread.target.warpThreads);
  if (config.cluster > 1) {
    ptx.arriveAtClusterBarrier();
    ptx.waitAtClusterBarrier();
  }
}

void lowerProducers(Thread& thread) {
  const BlockPlan& plan = thread.plan;
  for (const int pipeline : plan.pipelinesWith(Fetch::Tma)) {
    const Value owner = thread.word(plan.consumerWarps + plan.pipelines[pipeline].producer);
    thread.f.ifThen(thread.f.equal(thread.warp, owner), [&] { produce(thread, pipeline); });
  }
}

std::unique_ptr<CopyLowering> createTmaCopies(Thread& thread, std::span<PipelineState> states) {
  return std::make_unique<TmaCopies>(thread, states);
}

}  // namespace smalti::internal::codegen
