#pragma once

#include "codegen/templates/generate.h"

namespace smalti::internal::codegen {

/// What a template writes programs for. One that takes several stages has first made one of them.
struct Problem {
  Stage stage;
  Target target;
  SymbolValues sizes;
};

/// A template's answer to a kernel: why not, or how to find its programs for any sizes.
struct Scheduler {
  std::function<Candidates(const SymbolValues& sizes)> candidates;
  std::optional<Ceiling> ceiling;
};
using Verdict = std::variant<Refusal, Scheduler>;

inline Verdict accepted(Stage stage, const Target& target,
                        std::function<Candidates(const Problem&)> candidates,
                        std::optional<Ceiling> ceiling = {}) {
  return Scheduler{[stage = std::move(stage), target, candidates = std::move(candidates)](
                       const SymbolValues& sizes) { return candidates({stage, target, sizes}); },
                   std::move(ceiling)};
}

/// The most candidates that a template offers, and so that tuning times.
constexpr size_t shortList = 12;

// For every target
Candidates pointwiseCandidates(const Problem& problem);
Candidates reductionCandidates(const Problem& problem);
Candidates phasedRoutineCandidates(const Problem& problem);
Candidates tiledRoutineCandidates(const Problem& problem);
Verdict acceptDecodeAttention(const Kernel& kernel, const Target& target);

// For GPUs
Candidates matmulCandidates(const Problem& problem);
Candidates convCandidates(const Problem& problem);
Candidates attentionCandidates(const Problem& problem);
Verdict acceptGemv(const Kernel& kernel, const Target& target);
Verdict acceptQuantisedGemm(const Kernel& kernel, const Target& target);
Verdict acceptBackToBack(const Kernel& kernel, const Target& target);
Verdict acceptDepthwiseAndPooling(const Kernel& kernel, const Target& target);
Verdict acceptGemmThenWindow(const Kernel& kernel, const Target& target);
Verdict acceptRecurrence(const Kernel& kernel, const Target& target);
Verdict acceptGatedGemm(const Kernel& kernel, const Target& target);
Verdict acceptGemmWithRowSums(const Kernel& kernel, const Target& target);
Verdict acceptGemmWithColumnSums(const Kernel& kernel, const Target& target);

// For CPUs
Candidates cpuPointwiseCandidates(const Problem& problem);
Candidates cpuReductionCandidates(const Problem& problem);
Candidates cpuGemmCandidates(const Problem& problem);
Candidates cpuConvCandidates(const Problem& problem);
Candidates cpuAttentionCandidates(const Problem& problem);
Verdict acceptCpuDepthwise(const Kernel& kernel, const Target& target);

}  // namespace smalti::internal::codegen
