#pragma once

// A model repeats its layers, and an unrolled loop its steps. Such kernels are a family, whose
// program is written and compiled once. On a CPU they may also start at different places:
//
//   %1[i] = tanh(%0[i + 16])        %1[i] = tanh(%0[i + 16*c]), with c = 1, 2, 3
//   %1[i] = tanh(%0[i + 32])
//   %1[i] = tanh(%0[i + 48])

#include "codegen/kernel/kernel.h"

namespace smalti::internal::codegen {

struct Family {
  struct Member {
    size_t kernel;
    Exprs values;  ///< Of the symbols
  };

  /// What each member is, given its values, but for the graph's values in its buffers.
  Kernel pattern;
  Exprs symbols;
  std::vector<Member> members;  ///< In order
};

/// Every kernel is in one, and they are in the order of their first members. Only if `liftsOffsets`
/// have any symbols.
std::vector<Family> familiesOf(const std::vector<Kernel>& kernels, bool liftsOffsets);

}  // namespace smalti::internal::codegen
