#include "codegen/gpu/lower.h"

#include "codegen/gpu/crew.h"
#include "codegen/nvidia/tensor_copy.h"

namespace smalti::codegen {
namespace {

/// Each of a processor's four schedulers has this many registers for every lane.
constexpr int registersPerLane = 512;
/// What a crew's thread needs besides its accumulators, going by the built-in templates.
constexpr int workingRegisters = 40;

struct RegisterBudget {
  int atLaunch;
  int producer;
  int crew;
};

RegisterBudget registerBudgetOf(const BlockPlan& plan) {
  const int groups = plan.warps / 4;
  const int atLaunch = registersPerLane / groups / 8 * 8;
  const int producer = groups == 3 ? 40 : 32;
  return {atLaunch, producer, (atLaunch * groups - producer) / (groups - 1) / 8 * 8};
}

void declareLimits(Thread& thread) {
  const BlockPlan& plan = thread.plan;
  thread.f.addAttribute("nvvm.maxntid", std::to_string(plan.warps * thread.target.warpThreads));
  if (plan.movesRegisters) {
    thread.f.addAttribute("nvvm.maxnreg", std::to_string(registerBudgetOf(plan).atLaunch));
    return;
  }
  // A block that leaves room for another lets the next kernel start, and prefetch, beside it.
  const int halved = registersPerLane / ((2 * plan.warps + 3) / 4);
  const bool pairs = 2 * plan.sharedBytes <= thread.target.sharedBytes &&
                     plan.accumulators * 3 / 2 + workingRegisters <= halved;
  if (plan.accumulators > 0) thread.f.addAttribute("nvvm.minctasm", pairs ? "2" : "1");
}

void lowerProducers(Thread& thread) {
  const BlockPlan& plan = thread.plan;
  if (plan.movesRegisters) thread.ptx.setRegisterCount(registerBudgetOf(plan).producer, false);
  for (int stream = 0; stream < plan.streams.size(); ++stream) {
    if (plan.streams[stream].copier < 0) continue;
    const ir::Value owner = thread.word(plan.crewWarps + plan.streams[stream].copier);
    thread.f.ifThen(thread.f.equal(thread.warp, owner), [&] {
      produce(thread, stream, [&](const std::function<void()>& body) {
        forEachTask(thread, thread.word(0), 1, [&](ir::Value) { body(); });
      });
    });
  }
}

}  // namespace

std::string compileForGpu(const Program& program, const Target& target, CodeForm form) {
  const BlockPlan plan = planBlock(program, target);
  ir::Module module(target, program.wideIndices ? 64 : 32);
  Thread thread(program, target, plan, module);
  declareLimits(thread);
  initialiseBarriers(thread);
  const auto crew = [&] {
    if (plan.movesRegisters) thread.ptx.setRegisterCount(registerBudgetOf(plan).crew, true);
    lowerCrew(thread);
  };
  if (plan.copiers == 0) {
    crew();
  } else {
    thread.f.ifThen(thread.f.less(thread.warp, thread.word(plan.crewWarps)), crew,
                    [&] { lowerProducers(thread); });
  }
  thread.f.finish();
  // Hoisting out of loops is left to the assembler, which knows how many registers are spare.
  return module.emit(form,
                     "sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,early-cse,adce");
}

Geometry gpuGeometry(const Program& program, const Target& target) {
  const BlockPlan plan = planBlock(program, target);
  const Crew& crew = program.crew;
  const Expr& tasks = program.task.extent();
  const int resident = std::max(target.processors / crew.cluster, 1);
  Geometry geometry{(crew.persistent ? minimum(tasks, resident) : tasks) * crew.cluster,
                    plan.warps * target.warpThreads, crew.cluster, plan.sharedBytes};
  for (int stream = 0; stream < plan.streams.size(); ++stream) {
    if (plan.streams[stream].copier < 0) continue;
    geometry.tensorMaps.push_back(tensorMapOf(program.streams[stream], plan.streams[stream]));
  }
  return geometry;
}

}  // namespace smalti::codegen
