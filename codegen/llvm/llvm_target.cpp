#include "codegen/llvm/llvm_target.h"

#include <llvm-c/Core.h>
#include <llvm-c/Error.h>
#include <llvm-c/ErrorHandling.h>
#include <llvm-c/Support.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>

#include <mutex>

#include "ops/support/error.h"

namespace smalti::internal::codegen::ir {
namespace {

struct BackEnd {
  LlvmTarget target;
  void (*list)();
  void (*parts[3])();
};

#define SMALTI_BACK_END(Name)                                                                      \
  LLVMInitialize##Name##TargetInfo, {                                                              \
    LLVMInitialize##Name##Target, LLVMInitialize##Name##TargetMC, LLVMInitialize##Name##AsmPrinter \
  }

/// In the order of Architecture.
constexpr BackEnd backEnds[] = {
    {{"x86_64-unknown-linux-gnu", LLVMCCallConv, false}, SMALTI_BACK_END(X86)},
    {{"aarch64-unknown-linux-gnu", LLVMCCallConv, false}, SMALTI_BACK_END(AArch64)},
    {{"nvptx64-nvidia-cuda", LLVMPTXKernelCallConv, true}, SMALTI_BACK_END(NVPTX)},
    {{"amdgcn-amd-amdhsa", LLVMAMDGPUKERNELCallConv, false}, SMALTI_BACK_END(AMDGPU)},
    {{"spirv64v1.2-unknown-unknown", LLVMSPIRKERNELCallConv, false}, SMALTI_BACK_END(SPIRV)},
};

#undef SMALTI_BACK_END

void initialiseLlvm() {
  // LLVM ends the process if this handler returns.
  LLVMInstallFatalErrorHandler([](const char* reason) { internalError("LLVM: {}", reason); });
  // All at once, since the list of back ends is read without a lock.
  for (const BackEnd& backEnd : backEnds) backEnd.list();
  LLVMInitializeX86AsmParser();
  // Only x86 has this second scheduler, for AMD's processors. It takes a twentieth of the time to
  // compile, and they reorder the instructions anyway.
  const char* const options[] = {"smalti", "-nvptx-short-ptr", "-spirv-ext=+SPV_INTEL_subgroups",
                                 "-post-RA-scheduler=false"};
  LLVMParseCommandLineOptions(std::size(options), options, "");
}

}  // namespace

const LlvmTarget& llvmTargetOf(Architecture architecture) {
  static std::once_flag initialised, registered[std::size(backEnds)];
  const auto row = static_cast<size_t>(architecture);
  std::call_once(initialised, initialiseLlvm);
  std::call_once(registered[row], [&] {
    for (const auto initialise : backEnds[row].parts) initialise();
  });
  return backEnds[row].target;
}

std::string processorOf(const Target& target) {
  if (target.processor != "native") return target.processor;
  static const std::string name = takeMessage(LLVMGetHostCPUName());
  return name;
}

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
