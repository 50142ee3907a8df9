#pragma once

#include "codegen/kernel/kernel.h"
#include "codegen/target/cost_model.h"
#include "codegen/tile/program.h"
#include "ops/expr/index_algebra.h"

namespace smalti::internal::codegen {

/// One way to run a kernel, which writes its program when called.
struct Candidate {
  template <std::invocable Write>
    requires(!std::same_as<Write, Candidate>)
  Candidate(Write write, std::optional<Work> work = {}) : write(std::move(write)), work(work) {}
  Program operator()() const { return write(); }

  std::function<Program()> write;
  std::optional<Work> work;  ///< If the cost model ranked it
};

/// Those that are worth timing. The favourite comes first.
using Candidates = std::vector<Candidate>;

/// Why a template does not take a kernel. It is empty if the stages are not of the kinds that the
/// template is for.
struct Refusal {
  std::string reason;
};

/// A join that is right at every size, but pays only while `size` is at most `most`.
struct Ceiling {
  Expr size;
  int64_t most;
  Refusal above;
};

struct Acceptance {
  int rank;  ///< Of the template. Where a kernel could join either of two, the lower gains more.
  std::optional<Ceiling> ceiling;
};

/// That of the first template that accepts `kernel`, or why none does. Some template takes any one
/// stage.
std::variant<Acceptance, Refusal> accepts(const Kernel& kernel, const Target& target);

/// The programs of that template. They are tuned for the symbol values `sizes`, and are right for
/// all values up to those.
Candidates candidates(const Kernel& kernel, const Target& target, const SymbolValues& sizes);

}  // namespace smalti::internal::codegen
