#pragma once

#include "codegen/templates/templates.h"

namespace smalti::codegen::cpu {

/// The kernel, with `contract` for its anchor.
Program matmul(const Problem& problem, const Contract& contract);

}  // namespace smalti::codegen::cpu
