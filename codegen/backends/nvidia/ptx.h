#pragma once

// PTX instructions as inline assembly. Those that only one file issues are spelt there.
// Shared-memory addresses are 32-bit integers. A `predicate` that is not defined means always.

#include <string>

#include "codegen/llvm/function.h"

namespace smalti::internal::codegen {

/// "{$3, $4}"
std::string registerList(size_t first, size_t count);

/// The same PTX, without the patterns that ptxas is known to miscompile.
std::string avoidAssemblerFaults(const std::string& ptx);

class Ptx {
 public:
  using Value = ir::Value;
  using Values = ir::Values;

  explicit Ptx(ir::Function& f) : f_(f) {}

  /// `text` spells the outputs and then the operands as $0, $1 and so on. The outputs start as
  /// `tied`, if that is given.
  Values issue(const std::string& text, const Values& operands = {}, Value predicate = {},
               const ir::Types& outputs = {}, const Values& tied = {});

  /// The bits of the nearest tf32 to a Float32, or to its bits.
  Value roundToTensorFloat(Value value);

  void syncWarp();
  void barrier(Value id, int threads);

  /// Waits for the kernel before this one.
  void waitForPredecessor();

  void arriveExpecting(Value barrier, int64_t bytes, Value predicate = {});
  void waitForPhase(Value barrier, Value parity, bool acrossCluster = false);
  Value addressInBlock(Value address, Value rank);

 private:
  ir::Function& f_;
};

}  // namespace smalti::internal::codegen
