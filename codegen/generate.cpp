#include "codegen/generate.h"

#include "codegen/cpu/templates.h"
#include "codegen/templates/custom.h"
#include "ops/overloaded.h"

namespace smalti::codegen {

Candidates candidates(const Kernel& kernel, const Target& target, const SymbolValues& sizes) {
  const Problem problem{kernel, target, sizes};
  if (kernel.prequel) return afterProductCandidates(problem);
  const bool gpu = target.isGpu();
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
