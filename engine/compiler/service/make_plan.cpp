#include "engine/compiler/service/make_plan.h"

#include <algorithm>

#include "engine/compiler/service/kernel_cost.h"
#include "ops/graph/routine.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

/// Keeps the sums of sizes far from overflow.
constexpr int64_t largestBuffer = int64_t{1} << 44;

Plan serialPlan(const FusedModel& model, const SymbolValues& symbols, const Exprs& blocks) {
  Plan plan{symbols};
  std::map<ValueId, int> positions;
  for (int position = 0; position < std::ssize(model.kernels); ++position) {
    const codegen::Kernel& kernel = model.kernels[position];
    Step step{.kernel = position, .blocks = evaluate(blocks[position], symbols)};
    if (step.blocks <= 0) continue;
    const auto* call = std::get_if<RoutineCall>(&kernel.mainStage().anchor);
    step.overwrites = call != nullptr && call->callee->leavesGaps;
    for (int i = 0; i < std::ssize(kernel.buffers()); ++i) {
      const codegen::Buffer& buffer = kernel.buffers()[i];
      if (buffer.constant || buffer.onChip) continue;
      const int64_t elements = evaluate(buffer.elements, symbols);
      if (elements < 0 || elements > largestBuffer / bytesOf(buffer.type)) {
        invalidInput("{}: no memory holds a tensor of {} elements", originsOf(kernel), elements);
      }
      const auto [entry, isNew] = positions.emplace(buffer.value, plan.buffers.size());
      if (isNew) plan.buffers.push_back({buffer.value, elements * bytesOf(buffer.type)});
      (kernel.stores(i) ? step.writes : step.reads).push_back(entry->second);
    }
    const KernelCost cost = costOf(kernel, symbols);
    step.work = cost.operations + cost.bytes;
    plan.steps.push_back(std::move(step));
  }
  for (const auto* ports : {&model.graph.inputs, &model.graph.outputs}) {
    for (const Port& port : *ports) {
      if (positions.contains(port.value)) plan.buffers[positions.at(port.value)].inArena = false;
    }
  }
  return plan;
}

/// Only the proportions matter, so one SM of an H100 stands for every GPU's.
StepLoad loadOf(const codegen::Kernel& kernel, const SymbolValues& symbols, int64_t blocks,
                int processors) {
  constexpr double latency = 3;
  constexpr double bytesPerMicrosecond = 20e3;
  const double operationsPerMicrosecond =
      bytesOf(kernel.mainStage().operandType) == 2 ? 4e6 : 0.3e6;
  const KernelCost cost = costOf(kernel, symbols);
  const double busy =
      std::max(cost.operations / operationsPerMicrosecond, cost.bytes / bytesPerMicrosecond) /
      std::min<int64_t>(blocks, processors);
  return {latency + busy, busy < latency || blocks * 2 <= processors};
}

}  // namespace

Plan makePlan(const FusedModel& model, const codegen::Target& target, const SymbolValues& symbols,
              const Exprs& blocks, int mostStreams) {
  Plan plan = serialPlan(model, symbols, blocks);
  placeBuffers(plan);
  if (target.isGpu() && mostStreams > 1) {
    const auto loads = mapped(plan.steps, [&](const Step& step) {
      return loadOf(model.kernels[step.kernel], symbols, step.blocks, target.processors);
    });
    Plan overlapped = plan;
    assignStreams(overlapped, loads, mostStreams);
    if (overlapped.streams > 1) placeBuffers(overlapped);
    // Overlap lengthens lifetimes, and may add only a fifth to what the arena must hold.
    if (overlapped.arenaBytes <= std::max(plan.arenaBytes, plan.peakLiveBytes * 6 / 5)) {
      plan = std::move(overlapped);
    }
  }
  verify(plan);
  return plan;
}

}  // namespace smalti::internal::engine
