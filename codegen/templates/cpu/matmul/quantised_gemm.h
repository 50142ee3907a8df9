#pragma once

#include "codegen/templates/common/templates.h"

namespace smalti::codegen {

/// Whether the kernel is a Contract whose weights stay packed as codes.
bool isQuantisedContract(const Kernel& kernel);

Candidates cpuQuantisedContractCandidates(const Problem& problem);

}  // namespace smalti::codegen
