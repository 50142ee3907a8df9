// The gate and up projections of SwiGLU, or of any gated layer, as one GEMM. Each tile of the left
// operand is fetched once and multiplied by both matrices of weights, and the epilogue combines the
// two accumulators, so that the gate's results never go to memory.

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/common/handover.h"
#include "codegen/templates/gpu/matmul/gemm.h"

namespace smalti::internal::codegen {

Verdict acceptGatedGemm(const Kernel& kernel, const Target& target) {
  const std::vector<Stage>& stages = kernel.stages;
  if (stages.size() != 2 || !asDense(stages[0]) || !asDense(stages[1]) ||
      !feeds(stages[0], stages[1])) {
    return {};
  }
  const auto matched = matmulStagesOf(kernel);
  if (const auto* refusal = std::get_if<Refusal>(&matched)) return *refusal;
  const auto& [reductions, stage, twins] = std::get<MatmulStages>(matched);

  const Problem anySize{stage, target};
  Gemm gemm = gemmOf(anySize);
  gemm.twins = twins;
  if (!usesMma(target, stage.operandType) || feedOf(stage, gemm) != Feed::Copied)
    return Refusal{"only an MMA unit that reads the left operand where it was copied can share it"};
  if (promotesSums(anySize, gemm))
    return Refusal{"float8 sums already take two accumulators for each matmul"};
  if (sparsityOf(stage, gemm.right) == Sparsity::TwoInFour)
    return Refusal{"the sparse GEMM takes one matrix of weights"};
  return accepted(stage, target,
                  [gemm](const Problem& problem) { return gemmCandidates(problem, {gemm}); });
}

}  // namespace smalti::internal::codegen
