// Pipelines that TMA fetches. Each has a producer warp of its own, which runs through the block's
// tasks ahead of the consumer and has TMA fill a ring of stages. Each stage has a barrier that says
// "full" and one that says "empty", whose phases count the rounds. A pipeline of constants does not
// wait for the kernel before, so weights arrive while that one is still running.

#include <algorithm>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/backends/gpu/ring.h"
#include "codegen/backends/nvidia/hopper.h"
#include "codegen/backends/nvidia/ptx.h"
#include "codegen/tile/analysis.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

using ir::Value;
using ir::Values;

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

/// True in one lane of the warp.
Value elect(ir::Function& f) {
  return Ptx(f).issue("elect.sync _|$0, -1", {}, {}, {f.module().boolean()})[0];
}

/// Coordinates and im2col offsets go innermost first. `blocks` is a multicast mask, or zero.
void copyTensor(ir::Function& f, Value destination, Value map, const Values& coordinates,
                const Values& offsets, Value barrier, int blocks) {
  const ir::Type half = f.module().integer(16);
  std::string text = fmt::format(
      "cp.async.bulk.tensor.{}d.shared::cluster.global{}.mbarrier::complete_tx::bytes{} "
      "[$0], [$1, {}], [${}]",
      coordinates.size(), offsets.empty() ? "" : ".im2col", blocks ? ".multicast::cluster" : "",
      registerList(2, coordinates.size()), 2 + coordinates.size());
  Values operands = {destination, map};
  for (const Value value : coordinates) operands.push_back(f.convert(value, barrier.type()));
  operands.push_back(barrier);
  if (!offsets.empty()) text += ", " + registerList(operands.size(), offsets.size());
  for (const Value value : offsets) operands.push_back(f.convert(value, half));
  if (blocks != 0) {
    text += fmt::format(", ${}", operands.size());
    operands.push_back(ir::constant(half, blocks));
  }
  Ptx(f).issue(text, operands);
}

void copyTile(Thread& thread, int position, const Slot& slot) {
  ir::Function& f = thread.f;
  const Pipeline& pipeline = thread.program.pipelines[position];
  const PipelinePlan& plan = thread.plan.pipelines[position];
  Ptx(f).arriveExpecting(slot.full, plan.rows * plan.columns * bytesOf(plan.type));
  const Expr first = plan.multicast == 1 ? 0 : thread.program.rank * (plan.rows / plan.multicast);
  const auto* box = std::get_if<Box>(&pipeline.source);
  const int64_t partRows = box && box->partRows > 0 ? box->partRows : plan.rows;
  SMALTI_CHECK(partRows == plan.rows || (plan.multicast == 1 && partRows % 8 == 0));
  // Every copy's place comes first, so that any loads for them overlap.
  Exprs places;
  std::vector<Coordinates> copies;
  for (int64_t part = 0; part < plan.rows; part += partRows) {
    for (int64_t panel = 0; panel * plan.panelColumns() < plan.columns; ++panel) {
      const Expr row = first + part;
      const auto& [origin, offsets] =
          copies.emplace_back(coordinatesOf(pipeline, row, panel * plan.panelColumns()));
      places.push_back(row * plan.swizzleBytes + panel * plan.panelBytes());
      places.insert(places.end(), origin.rbegin(), origin.rend());
      places.insert(places.end(), offsets.rbegin(), offsets.rend());
    }
  }
  const Values values = evaluate(thread, places);
  const Value stage = thread.stageAddress(position, slot.stage);
  auto next = values.begin();
  const auto take = [&](size_t count) {
    next += static_cast<std::ptrdiff_t>(count);
    return Values(next - static_cast<std::ptrdiff_t>(count), next);
  };
  for (const Coordinates& copy : copies) {
    const Value within = f.convert(take(1)[0], stage.type());
    const Values origin = take(copy.origin.size()), offsets = take(copy.offsets.size());
    copyTensor(f, f.add(stage, within), tensorMapOf(thread, plan), origin, offsets, slot.full,
               plan.multicast == 1 ? 0 : (1 << plan.multicast) - 1);
  }
}

void produce(Thread& thread, int position) {
  ir::Function& f = thread.f;
  Ptx ptx(f);
  const Pipeline& pipeline = thread.program.pipelines[position];
  const PipelinePlan& plan = thread.plan.pipelines[position];
  f.ifThen(elect(f), [&] {
    RingCursor cursor(thread, plan.stages, thread.word(0));
    const auto nextFreeSlot = [&] {
      const Slot slot(thread, plan, cursor.take());
      // The phase before a barrier's first counts as complete, so the first round does not wait.
      ptx.waitForPhase(slot.empty, f.bitXor(slot.parity, thread.word(1)));
      return slot;
    };
    const bool constant = thread.program.buffers[viewOf(pipeline)->buffer].constant;
    if (thread.target.dependentLaunch && !(constant && thread.program.taskValues.empty()))
      ptx.waitForPredecessor();
    forEachTask(thread, thread.word(0), 1, [&](Value) {
      withTaskValues(thread, false, [&] {
        f.loop(evaluate(thread, pipeline.step.extent()), [&](Value step) {
          thread.bind(pipeline.step, step);
          copyTile(thread, position, nextFreeSlot());
        });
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
      if (isDot && pipelineOf(thread.program, root) == &pipeline) continue;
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
    if (plan.multicast == 1) {
      ptx_.issue("mbarrier.arrive.shared::cta.b64 _, [$0]", {slot.empty}, sends);
      return;
    }
    const Value peer = thread_.f.remainder(thread_.lane, thread_.word(plan.multicast));
    ptx_.issue("mbarrier.arrive.shared::cluster.b64 _, [$0]",
               {ptx_.addressInBlock(slot.empty, peer)}, sends);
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
  if (plan.producers == 0 && plan.clusterBarrier < 0 && plan.gatherBarriers < 0) return;
  Ptx ptx(thread.f);
  const auto initialise = [&](Value barrier, int arrivals) {
    ptx.issue(fmt::format("mbarrier.init.shared::cta.b64 [$0], {}", arrivals), {barrier});
  };
  const auto inOneLaneOf = [&](int warp, const std::function<void()>& body) {
    thread.f.ifThen(thread.f.equal(thread.warp, thread.word(warp)), [&] {
      thread.f.ifThen(elect(thread.f), [&] {
        body();
        ptx.issue("fence.mbarrier_init.release.cluster");
      });
    });
  };
  for (const PipelinePlan& pipeline : plan.pipelines) {
    if (pipeline.fetch != Fetch::Tma) continue;
    inOneLaneOf(plan.consumerWarps + pipeline.producer, [&] {
      ptx.issue("prefetch.tensormap [$0]", {tensorMapOf(thread, pipeline)});
      for (int stage = 0; stage < pipeline.stages; ++stage) {
        const Slot slot(thread, pipeline, {thread.word(stage)});
        initialise(slot.full, 1);
        initialise(slot.empty, config.warps * pipeline.multicast);
      }
    });
  }
  if (plan.clusterBarrier >= 0) {
    inOneLaneOf(0, [&] { initialise(thread.sharedAddress(plan.clusterBarrier), 1); });
  }
  if (plan.gatherBarriers >= 0) {
    inOneLaneOf(0, [&] {
      for (const int offset : {0, barrierBytes})
        initialise(thread.sharedAddress(plan.gatherBarriers + offset), 1);
    });
  }
  ptx.barrier(thread.word(0), plan.warps * thread.target.warpThreads);
  if (config.cluster > 1) {
    ptx.issue("barrier.cluster.arrive.relaxed.aligned");
    ptx.issue("barrier.cluster.wait.aligned");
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
