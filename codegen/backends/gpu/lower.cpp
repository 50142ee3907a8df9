#include "codegen/backends/gpu/lower.h"

#include <algorithm>

#include "codegen/backends/gpu/thread.h"
#include "codegen/tile/analysis.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// `target` as this program uses it.
Target targetFor(const Program& program, Target target) {
  if (program.wideOperands) target.tensorFloat32 = false;
  if (program.config.split != Split::None) target.tensorFloat32 = true;
  return target;
}

TensorMap tensorMapOf(const Pipeline& pipeline, const PipelinePlan& plan) {
  TensorMap map{*viewOf(pipeline), pipeline.type, plan.swizzleBytes};
  View& view = map.view;
  // A dimension of one element has no stride to speak of, but the encoder checks it all the same.
  for (int dimension = 0; dimension + 1 < view.extents.size(); ++dimension) {
    if (view.extents[dimension].integer() == 1) view.strides[dimension] = bufferAlignment;
  }
  const int rows = static_cast<int>(plan.rows / plan.multicast);
  const int columns = static_cast<int>(plan.panelColumns());
  if (const auto* box = std::get_if<Box>(&pipeline.source)) {
    map.box.assign(view.extents.size(), 1);
    map.box[box->rowDimension] = box->partRows > 0 ? static_cast<int>(box->partRows) : rows;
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

BlockPlan fittingPlan(const Program& program, const Target& target) {
  BlockPlan plan = planBlock(program, target);
  if (!plan.shortfall.empty()) unsupported("{}", plan.shortfall);
  return plan;
}

}  // namespace

std::string shortfallOf(const Program& program, const Target& machine) {
  return planBlock(program, targetFor(program, machine)).shortfall;
}

std::string compileForGpu(const Program& program, const Target& machine, CodeForm form,
                          CreateVendor* createVendor) {
  const Target target = targetFor(program, machine);
  const BlockPlan plan = fittingPlan(program, target);
  Thread thread(program, target, plan, createVendor);
  thread.vendor->declareLimits();
  thread.vendor->specialiseWarps(thread, [&] { lowerConsumer(thread); });
  thread.f.finish();
  return thread.vendor->emit(form);
}

Geometry gpuGeometry(const Program& program, const Target& machine) {
  const Target target = targetFor(program, machine);
  const BlockPlan plan = fittingPlan(program, target);
  const BlockConfig& config = program.config;
  const Expr& tasks = program.task.extent();
  Geometry geometry{.blocks = tasks * plan.cluster,
                    .threads = plan.warps * target.warpThreads,
                    .cluster = plan.cluster,
                    .localBytes = plan.sharedBytes,
                    .residents = config.persistent ? config.residents : 0,
                    .tasks = tasks};
  geometry.fitTo(target.processors);
  // Blocks that start beside the kernel before crowd onto whichever SMs it leaves first. They lose
  // far more than the launch if many fit on an SM and each runs long, as a routine's do and those
  // that compute their tiles, or if they wait for each other at every step.
  const auto isShort = [](const Loop* loop) { return isTrue(loop->counter.extent() <= 4); };
  const bool isRoutine = program.pipelines.empty() &&
                         std::ranges::any_of(program.buffers, &ProgramBuffer::ordered) &&
                         !(std::ranges::any_of(program.buffers, &ProgramBuffer::storedOnce) &&
                           std::ranges::all_of(statementsOf<Loop>(program), isShort));
  const bool gathers =
      plan.uses(Fetch::OnDemand) ||
      std::ranges::any_of(plan.pipelinesWith(Fetch::Prefetch), [&](const int pipeline) {
        return mmaKindOf(program, target, plan.pipelines[pipeline].type) == MmaKind::Warpgroup;
      });
  geometry.startsEarly = plan.gatherBarriers < 0 && !isRoutine && !gathers;
  for (const int pipeline : plan.pipelinesWith(Fetch::Tma)) {
    geometry.tensorMaps.push_back(
        tensorMapOf(program.pipelines[pipeline], plan.pipelines[pipeline]));
    // The MMA would only cut off the low bits.
    geometry.tensorMaps.back().rounds = roundsToTensorFloats(program);
  }
  return geometry;
}

}  // namespace smalti::internal::codegen
