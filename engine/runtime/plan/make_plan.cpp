#include "engine/runtime/plan/make_plan.h"

#include <algorithm>

#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

/// Keeps the sums of sizes far from overflow.
constexpr int64_t largestBuffer = int64_t{1} << 44;

Plan serialPlan(const Fusion& fusion, const SymbolValues& symbols, const Exprs& blocks) {
  Plan plan{symbols};
  std::map<ValueId, int> positions;
  for (int position = 0; position < std::ssize(fusion.kernels); ++position) {
    const KernelOutline& kernel = fusion.kernels[position];
    Step step{.kernel = position, .blocks = evaluate(blocks[position], symbols)};
    if (step.blocks <= 0) continue;
    step.overwrites = kernel.overwrites;
    for (const KernelOutline::Buffer& buffer : kernel.buffers) {
      if (buffer.isConstant) continue;
      const int64_t elements = evaluate(buffer.elements, symbols);
      if (elements < 0 || elements > largestBuffer / bytesOf(buffer.type)) {
        invalidInput("{}: no memory holds a tensor of {} elements", briefly(kernel.origins),
                     elements);
      }
      const auto [entry, isNew] = positions.emplace(buffer.value, plan.buffers.size());
      if (isNew) plan.buffers.push_back({buffer.value, elements * bytesOf(buffer.type)});
      (buffer.isStored ? step.writes : step.reads).push_back(entry->second);
    }
    const KernelCost cost = costOf(kernel, symbols);
    step.work = cost.operations + cost.bytes;
    plan.steps.push_back(std::move(step));
  }
  for (const ValueId port : fusion.ports) {
    if (positions.contains(port)) plan.buffers[positions.at(port)].inArena = false;
  }
  return plan;
}

/// Only the proportions matter, so one SM of an H100 stands for every GPU's.
StepLoad loadOf(const KernelOutline& kernel, const SymbolValues& symbols, int64_t blocks,
                int processors) {
  constexpr double latency = 3;
  constexpr double bytesPerMicrosecond = 20e3;
  const double operationsPerMicrosecond = bytesOf(kernel.operandType) == 2 ? 4e6 : 0.3e6;
  const KernelCost cost = costOf(kernel, symbols);
  const double busy =
      std::max(cost.operations / operationsPerMicrosecond, cost.bytes / bytesPerMicrosecond) /
      std::min<int64_t>(blocks, processors);
  return {latency + busy, busy < latency || blocks * 2 <= processors};
}

}  // namespace

Plan makePlan(const Fusion& fusion, const codegen::Target& target, const SymbolValues& symbols,
              const Exprs& blocks, int mostStreams) {
  Plan plan = serialPlan(fusion, symbols, blocks);
  placeBuffers(plan);
  if (target.isGpu() && mostStreams > 1) {
    const auto loads = mapped(plan.steps, [&](const Step& step) {
      return loadOf(fusion.kernels[step.kernel], symbols, step.blocks, target.processors);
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
