#pragma once

#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen {

/// For a decode Attention over a paged KV cache, on warpgroups with TMA. None for any other.
Candidates pagedAttentionCandidates(const Problem& problem);

}  // namespace smalti::internal::codegen
