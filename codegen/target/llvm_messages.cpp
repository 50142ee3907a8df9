#include "codegen/target/llvm_messages.h"

#include <llvm-c/Core.h>
#include <llvm-c/Error.h>

#include "ops/support/error.h"

namespace smalti::internal::codegen::ir {

std::string takeMessage(char* message) {
  std::string text = message ? message : "";
  LLVMDisposeMessage(message);
  return text;
}

void throwIfFailed(LLVMErrorRef error) {
  if (!error) return;
  char* message = LLVMGetErrorMessage(error);
  const std::string text = message;
  LLVMDisposeErrorMessage(message);
  ops::internalError("LLVM: {}", text);
}

}  // namespace smalti::internal::codegen::ir
