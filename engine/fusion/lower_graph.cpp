#include "engine/fusion/lower_graph.h"

#include <algorithm>

#include "codegen/cpu/templates.h"
#include "codegen/gpu/matrix_instruction.h"
#include "engine/fusion/absorb_row_sums.h"
#include "engine/fusion/chain_kernels.h"
#include "engine/fusion/chain_on_cpu.h"
#include "engine/fusion/clear_custom_outputs.h"
#include "engine/fusion/emit_kernels.h"
#include "engine/fusion/find_sparse_weights.h"
#include "engine/fusion/fuse_decoding.h"
#include "engine/fusion/keep_on_chip.h"
#include "engine/fusion/plan_groups.h"
#include "engine/passes/passes.h"

namespace smalti::engine {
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
                              !target.isGpu() || usesMatrixUnit(target, ElementType::Int8),
                              target.matrixUnit == codegen::MatrixUnit::Warpgroup,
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

}  // namespace smalti::engine
