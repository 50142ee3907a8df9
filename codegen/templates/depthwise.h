#pragma once

#include "codegen/templates/templates.h"

namespace smalti::codegen {

/// None unless the kernel is a convolution in which each feature reads the one channel of its own
/// index, with a filter small enough to unroll.
Candidates depthwiseCandidates(const Problem& problem);

}  // namespace smalti::codegen
