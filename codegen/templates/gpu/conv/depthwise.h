#pragma once

#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen {

/// Whether each feature reads the one channel of its own index, through a small filter.
bool isUnrollableDepthwise(const Conv& conv);

/// For a kernel whose Conv is that.
Candidates depthwiseCandidates(const Problem& problem);

}  // namespace smalti::internal::codegen
