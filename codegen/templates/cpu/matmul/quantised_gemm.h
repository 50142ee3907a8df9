#pragma once

#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen {

/// Whether the kernel is a Contract whose weights stay packed as codes.
bool isQuantisedGemm(const Stage& stage);

Candidates cpuQuantisedGemmCandidates(const Problem& problem);

}  // namespace smalti::internal::codegen
