// The table of templates. A new fusion is a function that accepts its stages, and a row here.

#include "codegen/templates/generate.h"

#include <algorithm>

#include "codegen/templates/common/access.h"
#include "codegen/templates/common/templates.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::codegen {
namespace {

Verdict acceptOneStage(const Kernel& kernel, const Target& target) {
  if (kernel.stages.size() > 1) return {};
  const Stage& stage = kernel.stages[0];
  const bool gpu = target.isGpu();
  const auto candidates = std::visit(
      Overloaded{
          [&](const Pointwise&) { return gpu ? pointwiseCandidates : cpuPointwiseCandidates; },
          [&](const Reductions&) { return gpu ? reductionCandidates : cpuReductionCandidates; },
          [](const RoutineCall& it) {
            return it.isBuiltIn() ? phasedRoutineCandidates : tiledRoutineCandidates;
          },
          [&](const Contract&) { return gpu ? matmulCandidates : cpuGemmCandidates; },
          [&](const Conv&) { return gpu ? convCandidates : cpuConvCandidates; },
          [&](const Attention&) { return gpu ? attentionCandidates : cpuAttentionCandidates; }},
      stage.anchor);
  return accepted(stage, target, candidates);
}

/// One for all the kernels that have no work at these sizes, so that they cost no compilation.
Program idleProgram(const SymbolValues& sizes) {
  Builder b({}, "idle");
  b.tasks({0});
  return b.finish(sizes);
}

struct Template {
  std::string_view name;
  Verdict (*accept)(const Kernel&, const Target&);
};

// By rank.
constexpr Template gpuTemplates[] = {
    {"GEMV", acceptGemv},
    {"quantised GEMM", acceptQuantisedGemm},
    {"decode attention", acceptDecodeAttention},
    {"back-to-back GEMM", acceptBackToBack},
    {"depthwise convolution and pooling", acceptDepthwiseAndPooling},
    {"GEMM and window", acceptGemmThenWindow},
    {"gated GEMM", acceptGatedGemm},
    {"GEMM with row sums", acceptGemmWithRowSums},
    {"GEMM with column sums", acceptGemmWithColumnSums},
    {"recurrence", acceptRecurrence},
    {"one stage", acceptOneStage},
};
constexpr Template cpuTemplates[] = {
    {"decode attention", acceptDecodeAttention},
    {"inverted residual", acceptCpuDepthwise},
    {"one stage", acceptOneStage},
};

/// With the rank of the template that accepts.
std::pair<int, Verdict> verdictOf(const Kernel& kernel, Target target) {
  target.tensorFloat32 &= !kernel.mainStage().numerics.wide;
  using Templates = std::span<const Template>;
  std::string reasons;
  int rank = 0;
  for (const Template& each : target.isGpu() ? Templates(gpuTemplates) : Templates(cpuTemplates)) {
    Verdict verdict = each.accept(kernel, target);
    const auto* refusal = std::get_if<Refusal>(&verdict);
    if (!refusal) return {rank, std::move(verdict)};
    if (!refusal->reason.empty())
      reasons += fmt::format("{}{}: {}", reasons.empty() ? "" : "; ", each.name, refusal->reason);
    ++rank;
  }
  return {rank, Refusal{reasons}};
}

}  // namespace

std::variant<Acceptance, Refusal> accepts(const Kernel& kernel, const Target& target) {
  const auto [rank, verdict] = verdictOf(kernel, target);
  if (const auto* refusal = std::get_if<Refusal>(&verdict)) return *refusal;
  return Acceptance{rank, std::get<Scheduler>(verdict).ceiling};
}

Candidates candidates(const Kernel& kernel, const Target& target, const SymbolValues& sizes) {
  const auto isEmpty = [&](const Stage& it) {
    return boundsWithin(countOf(it.axes), sizes).high <= 0;
  };
  if (std::ranges::all_of(kernel.stages, isEmpty)) return {[=] { return idleProgram(sizes); }};
  const Verdict verdict = verdictOf(kernel, target).second;
  if (const auto* refusal = std::get_if<Refusal>(&verdict))
    internalError("no template accepts the kernel. {}\n{}", refusal->reason, toString(kernel));
  return std::get<Scheduler>(verdict).candidates(sizes);
}

}  // namespace smalti::internal::codegen
