#pragma once

#include "codegen/kernel/kernel.h"
#include "codegen/target/target.h"
#include "codegen/tile/program.h"
#include "ops/expr/index_algebra.h"

namespace smalti::internal::codegen {

/// The ways to run a kernel that are worth timing, each of which writes its program when called.
/// The cost model's favourite comes first.
using Candidates = std::vector<std::function<Program()>>;

/// Why a template does not take a kernel. It is empty if the stages are not of the kinds that the
/// template is for.
struct Refusal {
  std::string reason;
};

/// The rank of the first template that accepts `kernel`, or why none does. Where a kernel could
/// join either of two others, the lower rank gains more. Some template takes any one stage.
std::variant<int, Refusal> accepts(const Kernel& kernel, const Target& target);

/// The programs of that template. They are tuned for the symbol values `sizes`, and are right for
/// all values up to those.
Candidates candidates(const Kernel& kernel, const Target& target, const SymbolValues& sizes);

}  // namespace smalti::internal::codegen
