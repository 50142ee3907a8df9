#pragma once

// The stages that the GEMM and the GEMV both take: a norm's, and one or two matmuls.

#include "codegen/templates/gpu/matmul/gemm.h"

namespace smalti::internal::codegen {

struct MatmulStages {
  const Stage* reductions = nullptr;
  /// The first Contract, with the outputs of all of them that have memory.
  Stage stage;
  std::vector<Twin> twins;
};

/// The stages as that, if they are Contracts of one left operand, perhaps after Reductions. The
/// second Contract may read the first one's outputs where they are stored.
std::variant<Refusal, MatmulStages> matmulStagesOf(const Kernel& kernel);

}  // namespace smalti::internal::codegen
