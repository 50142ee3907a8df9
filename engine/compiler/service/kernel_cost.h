#pragma once

#include <string>

#include "codegen/kernel/kernel.h"
#include "ops/expr/index_algebra.h"

namespace smalti::internal::engine {

/// The least that any program for a kernel must do.
struct KernelCost {
  int64_t operations;
  int64_t bytes;
};

KernelCost costOf(const codegen::Kernel& kernel, const SymbolValues& symbols);

/// Whether it is a matmul, a convolution or the like, whose operands a precision rounds.
bool multiplies(const codegen::Stage& stage);

/// One line: "Contract float16 batch=1 M=128 N=768 K=3072 buffers=3".
std::string summaryOf(const codegen::Kernel& kernel, const SymbolValues& symbols);

/// The model's nodes in a kernel, cut short for a message.
std::string originsOf(const codegen::Kernel& kernel);

}  // namespace smalti::internal::engine
