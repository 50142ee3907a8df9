#pragma once

#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen {

/// For a decode Attention over a paged KV cache, on 16-bit tensor cores. None for any other.
Candidates pagedAttentionCandidates(const Problem& problem);

}  // namespace smalti::internal::codegen
