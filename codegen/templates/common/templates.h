#pragma once

#include "codegen/templates/generate.h"

namespace smalti::internal::codegen {

/// What every template is given. Candidates copy it, and so refer to the caller's objects.
struct Problem {
  const Kernel& kernel;
  const Target& target;
  const SymbolValues& sizes;
};

/// The most candidates that a template offers, and so that tuning times.
constexpr size_t shortList = 12;

// For every target
Candidates pointwiseCandidates(const Problem& problem);
Candidates reductionCandidates(const Problem& problem);
Candidates recurrenceCandidates(const Problem& problem);

// For GPUs
Candidates matmulCandidates(const Problem& problem);
Candidates convCandidates(const Problem& problem);
Candidates attentionCandidates(const Problem& problem);
/// For a kernel with a prequel. There are none if too few lines of its results fit on chip.
Candidates gemmThenWindowCandidates(const Problem& problem);

}  // namespace smalti::internal::codegen
