#pragma once

#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen::cpu {

/// No candidate unless the stores take their elements from a few runs in turn.
Candidates interleaving(const Problem& problem);

}  // namespace smalti::internal::codegen::cpu
