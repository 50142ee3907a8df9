#include "codegen/templates/generate.h"

#include "codegen/templates/common/custom.h"
#include "codegen/templates/common/decode_attention.h"
#include "codegen/templates/cpu/matmul/quantised_gemm.h"
#include "codegen/templates/cpu/templates.h"
#include "codegen/templates/gpu/matmul/gemv.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::codegen {

Candidates candidates(const Kernel& kernel, const Target& target, const SymbolValues& sizes) {
  if (kernel.numerics.wide && target.tensorFloat32) {
    const auto plain = std::make_shared<Target>(target);
    plain->tensorFloat32 = false;
    Candidates found = candidates(kernel, *plain, sizes);
    for (auto& write : found) write = [plain, write] { return write(); };  // Keeps its target alive
    return found;
  }
  const Problem problem{kernel, target, sizes};
  const bool gpu = target.isGpu();
  if (gpu && kernel.prequel) return gemmThenWindowCandidates(problem);
  if (const auto* it = std::get_if<Attention>(&kernel.anchor); it && isDecodeAttention(*it))
    return gpu ? decodeAttentionCandidates(problem) : cpuDecodeAttentionCandidates(problem);
  if (gpu && asGemv(kernel)) return gemvCandidates(problem);
  if (!gpu && isQuantisedGemm(kernel)) return cpuQuantisedGemmCandidates(problem);
  return std::visit(Overloaded{[&](const Pointwise&) { return pointwiseCandidates(problem); },
                               [&](const Reductions&) { return reductionCandidates(problem); },
                               [&](const Recurrence&) { return recurrenceCandidates(problem); },
                               [&](const Custom&) { return customCandidates(problem); },
                               [&](const Contract&) {
                                 return gpu ? matmulCandidates(problem)
                                            : cpuGemmCandidates(kernel, target, sizes);
                               },
                               [&](const Conv&) {
                                 return gpu ? convCandidates(problem)
                                            : cpuConvCandidates(kernel, target, sizes);
                               },
                               [&](const Attention&) {
                                 return gpu ? attentionCandidates(problem)
                                            : cpuAttentionCandidates(kernel, target, sizes);
                               }},
                    kernel.anchor);
}

}  // namespace smalti::internal::codegen
