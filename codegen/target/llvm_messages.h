#pragma once

// The strings and errors that LLVM's C interface leaves to its caller to free.

#include <string>

struct LLVMOpaqueError;

namespace smalti::internal::codegen::ir {

std::string takeMessage(char* message);

/// Throws an Internal error unless `error` is null.
void throwIfFailed(LLVMOpaqueError* error);

}  // namespace smalti::internal::codegen::ir
