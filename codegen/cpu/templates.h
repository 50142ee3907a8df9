#pragma once

// The CPU's own schedules, each a register-sized tile inside cache loops. See candidates().

#include "codegen/generate.h"

namespace smalti::codegen {

Candidates cpuContractCandidates(const Kernel& kernel, const Target& target,
                                 const SymbolValues& sizes);
Candidates cpuConvCandidates(const Kernel& kernel, const Target& target, const SymbolValues& sizes);
Candidates cpuAttentionCandidates(const Kernel& kernel, const Target& target,
                                  const SymbolValues& sizes);

}  // namespace smalti::codegen
