#pragma once

#include <string>

#include "ops/types/tensor.h"

namespace smalti::internal::codegen::tests {

/// Takes the AArch64 code of the program `name` as HostCode would, and runs its tasks under
/// qemu-user, the last one first. The tensors are copied there, each between unmapped pages as
/// guardedTensor lays it, and back.
void runUnderQemu(const std::string& code, const std::string& name,
                  const std::vector<ops::Tensor>& arguments, const std::vector<int64_t>& symbols,
                  const ops::Tensor& scratch, int64_t tasks);

}  // namespace smalti::internal::codegen::tests
