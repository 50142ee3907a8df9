#include "codegen/llvm/spirv_turn.h"

#include <array>
#include <cstddef>

namespace smalti::internal::codegen::ir {

// llvm::SPIRVModuleAnalysis::MAI and its destructor. LLVM installs no header for them, so the build
// reads the size from the library.
using SpirvTables = std::array<std::byte, SMALTI_SPIRV_TABLES_BYTES>;
extern SpirvTables spirvTables asm("_ZN4llvm19SPIRVModuleAnalysis3MAIE");
void destroySpirvTables(SpirvTables* tables) asm("_ZN4llvm5SPIRV18ModuleAnalysisInfoD2Ev");

namespace {

std::mutex turn;

/// Newly constructed, they own no memory, and point only into themselves.
const SpirvTables& newTables() {
  static const SpirvTables bytes = spirvTables;
  return bytes;
}

}  // namespace

SpirvTurn::SpirvTurn() : lock_(turn) { newTables(); }

SpirvTurn::~SpirvTurn() {
  destroySpirvTables(&spirvTables);
  spirvTables = newTables();
}

}  // namespace smalti::internal::codegen::ir
