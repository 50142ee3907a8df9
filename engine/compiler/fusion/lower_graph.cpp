#include "engine/compiler/fusion/lower_graph.h"

#include <algorithm>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/common/access.h"
#include "engine/compiler/fusion/groups/group.h"
#include "engine/compiler/fusion/stages/stages.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

/// A CPU rounds the operands of a Float32 GEMM by weights as it copies them, and stores everything
/// in the model's own types.
void roundOperandsOnCpu(FusedModel& model, const Arithmetic& arithmetic) {
  const auto isWide = [&](const std::string& node) { return arithmetic.wide.whole.contains(node); };
  for (codegen::Kernel& kernel : model.kernels) {
    codegen::Stage& stage = kernel.stages[0];
    const auto* contract = std::get_if<Contract>(&stage.anchor);
    const auto* conv = std::get_if<Conv>(&stage.anchor);
    if ((contract || (conv && conv->groups == 1)) && stage.result.type() == ElementType::Float32 &&
        isPackable(stage, contract ? contract->right : conv->weight) && !stage.numerics.wide &&
        std::ranges::none_of(kernel.origins, isWide)) {
      stage.operandType = arithmetic.precision;
    }
  }
}

/// Has each kernel report an overflow of any Float16 that the model does not itself declare.
void checkRanges(FusedModel& model) {
  for (codegen::Kernel& kernel : model.kernels) {
    for (codegen::Stage& stage : kernel.stages) stage.numerics.narrowed = true;
  }
}

}  // namespace

FusedModel lowerGraph(Graph graph, const codegen::Target& target, ElementType precision,
                      const WideNodes& wide, const SymbolValues& limits) {
  const Arithmetic arithmetic{target.isGpu(),
                              precision,
                              !target.isGpu() || usesMma(target, ElementType::Int8),
                              target.hasFloat8Mma(),
                              wide,
                              target.hasWarpgroupTf32(),
                              target.flushesSubnormalOperands(),
                              target.processors,
                              target.vectorBytes,
                              usesWarpgroupMma(target, ElementType::Float16),
                              usesMma(target, ElementType::Float16)};
  FusedModel model{.graph = std::move(graph), .regime = Regime(limits)};
  runPasses(model.graph, arithmetic, model.regime, model.refusals);
  model.kernels = emitKernels(model.graph, planGroups(model.graph, !target.isGpu(), model.refusals),
                              arithmetic);
  // Each kernel has one stage until the merger.
  if (!target.isGpu()) roundOperandsOnCpu(model, arithmetic);
  findSparseWeights(model, target);
  groupQueryHeads(model);
  mergeKernels(model, target);
  splitKeys(model, target);
  splitLongSums(model, target);
  peelLastWaves(model, target);
  clearCustomOutputs(model);
  if (target.isGpu() && precision == ElementType::Float16) checkRanges(model);
  return model;
}

}  // namespace smalti::internal::engine
