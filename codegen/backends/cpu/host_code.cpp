#include "codegen/backends/cpu/host_code.h"

#include <llvm-c/Core.h>
#include <llvm-c/LLJIT.h>

#include <atomic>
#include <future>

#include "codegen/target/llvm_target.h"
#include "ops/support/fork.h"

namespace smalti::internal::codegen {
namespace {

/// One for the process, never destroyed, since code may be released during static destruction.
LLVMOrcLLJITRef linker() {
  static LLVMOrcLLJITRef jit = [] {
    ir::llvmTargetOf(hostTarget(1).architecture);  // Registers the back end
    LLVMOrcLLJITRef created = nullptr;
    ir::throwIfFailed(LLVMOrcCreateLLJIT(&created, nullptr));
    return created;
  }();
  return jit;
}

}  // namespace

HostCode::HostCode(std::string_view object, const std::string& name) {
  // Different programs may have one name, so each gets a library of its own.
  static std::atomic<int64_t> libraries = 0;
  LLVMOrcExecutionSessionRef session = LLVMOrcLLJITGetExecutionSession(linker());
  LLVMOrcJITDylibRef library = nullptr;
  ir::throwIfFailed(LLVMOrcExecutionSessionCreateJITDylib(session, &library,
                                                          std::to_string(libraries++).c_str()));
  memory_ = std::shared_ptr<void>(library, [](LLVMOrcJITDylibRef owned) {
    const ops::ForkDelay delay;
    LLVMConsumeError(LLVMOrcJITDylibClear(owned));
  });
  ir::throwIfFailed(LLVMOrcLLJITAddObjectFile(
      linker(), library,
      LLVMCreateMemoryBufferWithMemoryRangeCopy(object.data(), object.size(), name.c_str())));

  struct Answer {
    LLVMErrorRef error = nullptr;
    LLVMOrcExecutorAddress address = 0;
  };
  std::promise<Answer> answer;
  LLVMOrcCJITDylibSearchOrderElement order{library, LLVMOrcJITDylibLookupFlagsMatchAllSymbols};
  LLVMOrcCLookupSetElement wanted{LLVMOrcLLJITMangleAndIntern(linker(), name.c_str()),
                                  LLVMOrcSymbolLookupFlagsRequiredSymbol};
  LLVMOrcExecutionSessionLookup(
      session, LLVMOrcLookupKindStatic, &order, 1, &wanted, 1,
      [](LLVMErrorRef error, LLVMOrcCSymbolMapPairs found, size_t, void* promise) {
        static_cast<std::promise<Answer>*>(promise)->set_value(
            {error, error ? 0 : found[0].Sym.Address});
      },
      &answer);
  const Answer found = answer.get_future().get();
  ir::throwIfFailed(found.error);
  entry_ = reinterpret_cast<Entry>(found.address);
}

}  // namespace smalti::internal::codegen
