#pragma once

// The CPU's own schedules, each a register-sized tile inside cache loops. See candidates().

#include "codegen/templates/generate.h"

namespace smalti::internal::codegen {

Candidates cpuGemmCandidates(const Kernel& kernel, const Target& target, const SymbolValues& sizes);
Candidates cpuConvCandidates(const Kernel& kernel, const Target& target, const SymbolValues& sizes);
Candidates cpuAttentionCandidates(const Kernel& kernel, const Target& target,
                                  const SymbolValues& sizes);

/// Whether it is a Float32 product by weights, whose operands may be BFloat16.
bool cpuRoundsOperands(const Kernel& kernel);

/// Whether a depthwise Conv that has been given a prequel, or a pooling for its sequel, has a
/// template, and is faster for it.
bool cpuGainsByNeighbours(const Kernel& kernel, const Target& target);

}  // namespace smalti::internal::codegen
