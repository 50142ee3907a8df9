#include "codegen/templates/generate.h"

#include "codegen/templates/common/custom.h"
#include "codegen/templates/common/decode_attention.h"
#include "codegen/templates/cpu/matmul/quantised_gemm.h"
#include "codegen/templates/cpu/templates.h"
#include "codegen/templates/gpu/matmul/gemv.h"
#include "ops/support/overloaded.h"

namespace smalti::codegen {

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
  if (gpu && kernel.prequel) return afterProductCandidates(problem);
  if (const auto* it = std::get_if<Attention>(&kernel.anchor); it && isSingleQuery(*it))
    return gpu ? singleQueryCandidates(problem) : cpuSingleQueryCandidates(problem);
  if (gpu && asFewRows(kernel)) return fewRowsCandidates(problem);
  if (!gpu && isQuantisedContract(kernel)) return cpuQuantisedContractCandidates(problem);
  return std::visit(Overloaded{[&](const Pointwise&) { return pointwiseCandidates(problem); },
                               [&](const Reductions&) { return reductionCandidates(problem); },
                               [&](const Recurrence&) { return recurrenceCandidates(problem); },
                               [&](const Custom&) { return customCandidates(problem); },
                               [&](const Contract&) {
                                 return gpu ? matmulCandidates(problem)
                                            : cpuContractCandidates(kernel, target, sizes);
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

}  // namespace smalti::codegen
