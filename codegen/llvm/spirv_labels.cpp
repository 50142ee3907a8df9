#include "codegen/llvm/spirv_labels.h"

// LLVM's C interface cannot add a machine pass.
#include <llvm/CodeGen/MachineFunctionPass.h>
#include <llvm/CodeGen/Passes.h>
#include <llvm/CodeGen/TargetPassConfig.h>
#include <llvm/Target/RegisterTargetPassConfigCallback.h>

namespace smalti::internal::codegen::ir {
namespace {

struct RenumberBlocks : llvm::MachineFunctionPass {
  static inline char id = 0;
  /// Only one thread at a time emits SPIR-V.
  static inline unsigned numbersUsed = 0;

  RenumberBlocks() : MachineFunctionPass(id) {}

  bool runOnMachineFunction(llvm::MachineFunction& function) override {
    while (function.getNumBlockIDs() < numbersUsed) function.addToMBBNumbering(nullptr);
    for (llvm::MachineBasicBlock& block : function) {
      function.removeFromMBBNumbering(block.getNumber());
      block.setNumber(static_cast<int>(function.addToMBBNumbering(&block)));
    }
    numbersUsed = function.getNumBlockIDs();
    return true;
  }
};

void addPass(llvm::TargetMachine& machine, llvm::PassManagerBase&, llvm::TargetPassConfig* passes) {
  if (machine.getTargetTriple().isSPIRV())
    passes->insertPass(&llvm::MachineSanitizerBinaryMetadataID, new RenumberBlocks);
}

}  // namespace

void keepSpirvLabelsApart() {
  // Never destroyed, since another thread may be compiling as the process ends.
  [[maybe_unused]] static const auto* hook = new llvm::RegisterTargetPassConfigCallback(addPass);
}

}  // namespace smalti::internal::codegen::ir
