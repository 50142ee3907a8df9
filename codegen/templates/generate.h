#pragma once

#include "codegen/kernel/kernel.h"
#include "codegen/target/target.h"
#include "codegen/tile/program.h"
#include "ops/expr/index_algebra.h"

namespace smalti::internal::codegen {

/// The ways to run a kernel that are worth timing, each of which writes its program when called.
/// The cost model's favourite comes first. They refer to the arguments that they were made from.
using Candidates = std::vector<std::function<Program()>>;

/// Picks the template for `kernel`. Its programs are tuned for the symbol values `sizes`, and are
/// right for all values up to those.
Candidates candidates(const Kernel& kernel, const Target& target, const SymbolValues& sizes);

}  // namespace smalti::internal::codegen
