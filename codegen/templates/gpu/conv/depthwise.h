#pragma once

#include "codegen/templates/common/handover.h"
#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen {

/// Whether each feature reads the one channel of its own index, through a small filter.
bool isUnrollableDepthwise(const Conv& conv);

/// Whether this template, rather than the GEMM, takes the Conv.
bool runsInStrips(const Problem& problem);

/// For a stage whose Conv is that.
Candidates depthwiseCandidates(const Problem& problem, const std::optional<TrailingSum>& pooling);

/// The Reductions after such a stage, if they pool its planes and are worth doing in its kernel.
std::variant<Refusal, TrailingSum> poolingOf(const Stage& conv, const Stage& reductions,
                                             const Target& target);

}  // namespace smalti::internal::codegen
