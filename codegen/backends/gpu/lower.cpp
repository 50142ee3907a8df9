#include "codegen/backends/gpu/lower.h"

#include <algorithm>

#include "codegen/backends/gpu/lower_block.h"
#include "codegen/backends/nvidia/nvidia_vendor.h"
#include "codegen/backends/nvidia/tma.h"

namespace smalti::internal::codegen {
namespace {

void lowerProducers(Thread& thread) {
  const BlockPlan& plan = thread.plan;
  if (plan.movesRegisters) thread.ptx.setRegisterCount(registerBudgetOf(plan).producer, false);
  for (int pipeline = 0; pipeline < plan.pipelines.size(); ++pipeline) {
    if (plan.pipelines[pipeline].copier < 0) continue;
    const ir::Value owner = thread.word(plan.consumerWarps + plan.pipelines[pipeline].copier);
    thread.f.ifThen(thread.f.equal(thread.warp, owner), [&] {
      produce(thread, pipeline, [&](const std::function<void()>& body) {
        forEachTask(thread, thread.word(0), 1, [&](ir::Value) { body(); });
      });
    });
  }
}

/// `target` as this program uses it.
Target targetFor(const Program& program, Target target) {
  if (program.wideOperands) target.tensorFloat32 = false;
  // Only sparse wgmma, and that of integers whose signs may differ, ask for a newer driver.
  bool recent = std::ranges::count(program.pipelines, ElementType::Int8, &Pipeline::type) > 0;
  forEachStatement(program.body, [&](const Statement& statement) {
    const auto* dot = std::get_if<Dot>(&statement.kind());
    recent |= dot && dot->selection.defined();
  });
  if (recent && target.mmaUnit == MmaUnit::Warpgroup) target.features = "+ptx84";
  return target;
}

}  // namespace

std::string compileForGpu(const Program& program, const Target& machine, CodeForm form) {
  const Target target = targetFor(program, machine);
  const BlockPlan plan = planBlock(program, target);
  ir::Module module(target, program.wideIndices ? 64 : 32);
  Thread thread(program, target, plan, module);
  thread.vendor->declareLimits();
  initialiseBarriers(thread);
  const auto config = [&] {
    if (plan.movesRegisters) thread.ptx.setRegisterCount(registerBudgetOf(plan).config, true);
    lowerBlock(thread);
  };
  if (plan.copiers == 0) {
    config();
  } else {
    thread.f.ifThen(thread.f.less(thread.warp, thread.word(plan.consumerWarps)), config,
                    [&] { lowerProducers(thread); });
  }
  thread.f.finish();
  return thread.vendor->emit(form);
}

Geometry gpuGeometry(const Program& program, const Target& machine) {
  const Target target = targetFor(program, machine);
  const BlockPlan plan = planBlock(program, target);
  const BlockConfig& config = program.config;
  const Expr& tasks = program.task.extent();
  const int resident = std::max(target.processors / plan.cluster, 1);
  Geometry geometry{(config.persistent ? minimum(tasks, resident) : tasks) * plan.cluster,
                    plan.warps * target.warpThreads, plan.cluster, plan.sharedBytes};
  for (int pipeline = 0; pipeline < plan.pipelines.size(); ++pipeline) {
    if (plan.pipelines[pipeline].copier < 0) continue;
    geometry.tensorMaps.push_back(
        tensorMapOf(program.pipelines[pipeline], plan.pipelines[pipeline]));
    // wgmma would only cut off the low bits.
    geometry.tensorMaps.back().rounds = config.tensorFloatGroups;
  }
  return geometry;
}

}  // namespace smalti::internal::codegen
