#pragma once

#include "codegen/target/target.h"

struct LLVMOpaqueError;

namespace smalti::internal::codegen::ir {

/// What LLVM must be told of an architecture.
struct LlvmTarget {
  const char* triple;
  unsigned convention;  ///< The LLVMCallConv of a kernel
  bool loadsText;       ///< Whether a device takes assembly language, rather than an object file
};

/// The first call for an architecture registers its back end, and the handler of fatal errors.
const LlvmTarget& llvmTargetOf(Architecture architecture);

/// Target::processor, or LLVM's name for the CPU that "native" stands for.
std::string processorOf(const Target& target);

/// Frees a string that LLVM's C interface leaves to its caller.
std::string takeMessage(char* message);

/// Throws an Internal error unless `error` is null.
void throwIfFailed(LLVMOpaqueError* error);

}  // namespace smalti::internal::codegen::ir
