#include "engine/compiler/fusion/lower_graph.h"

#include <algorithm>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/cpu/templates.h"
#include "engine/compiler/fusion/groups/emit_kernels.h"
#include "engine/compiler/fusion/groups/plan_groups.h"
#include "engine/compiler/fusion/stages/absorb_row_sums.h"
#include "engine/compiler/fusion/stages/chain_kernels.h"
#include "engine/compiler/fusion/stages/chain_on_cpu.h"
#include "engine/compiler/fusion/stages/clear_custom_outputs.h"
#include "engine/compiler/fusion/stages/find_sparse_weights.h"
#include "engine/compiler/fusion/stages/fuse_decoding.h"
#include "engine/compiler/fusion/stages/keep_on_chip.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

/// A CPU rounds operands as it copies them, and stores everything in the model's own types.
void roundOperandsOnCpu(FusedModel& model, const Arithmetic& arithmetic) {
  const auto isWide = [&](const std::string& node) { return arithmetic.wide.whole.contains(node); };
  for (codegen::Kernel& kernel : model.kernels) {
    if (codegen::cpuRoundsOperands(kernel) && !kernel.numerics.wide &&
        std::ranges::none_of(kernel.origins, isWide)) {
      kernel.operandType = arithmetic.precision;
    }
  }
}

/// Has each kernel report an overflow of any Float16 that the model does not itself declare.
void checkRanges(FusedModel& model) {
  for (codegen::Kernel& kernel : model.kernels) {
    kernel.numerics.narrowed = true;
    for (codegen::Buffer& buffer : kernel.buffers) {
      const Value& value = model.graph[buffer.value];
      buffer.mayOverflow = value.type == ElementType::Float16 && !value.numerics.narrowed;
    }
  }
}

}  // namespace

FusedModel lowerGraph(Graph graph, const codegen::Target& target, ElementType precision,
                      const WideNodes& wide) {
  const Arithmetic arithmetic{target.isGpu(),
                              precision,
                              !target.isGpu() || usesMma(target, ElementType::Int8),
                              target.mmaUnit == codegen::MmaUnit::Warpgroup,
                              wide,
                              hasTensorFloatGroups(target)};
  FusedModel model{std::move(graph)};
  runPasses(model.graph, arithmetic, model.refusals);
  model.kernels = emitKernels(model.graph, planGroups(model.graph, model.refusals), arithmetic);
  fuseDecoding(model, target);
  if (!target.isGpu()) roundOperandsOnCpu(model, arithmetic);
  chainOnCpu(model, target);
  chainKernels(model, target);
  keepProductsOnChip(model, target);
  absorbRowSums(model, target);
  findSparseWeights(model, target);
  clearCustomOutputs(model);
  if (target.isGpu() && precision == ElementType::Float16) checkRanges(model);
  return model;
}

}  // namespace smalti::internal::engine
