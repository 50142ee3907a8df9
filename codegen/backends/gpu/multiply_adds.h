#pragma once

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// One task's Dots, where no MMA unit takes them: each thread multiplies out of shared memory.
///
/// A Dot need not be done before it is waited for. So in a long GEMM the last k of a step is
/// multiplied during the next step, while that one's first operands are on their way:
///
///   barrier | load 0 | multiply 15 | load 1 | multiply 0 | ... | load 15 | multiply 14 | barrier
class MultiplyAdds : public MmaLowering {
 public:
  explicit MultiplyAdds(Thread& thread);

  void start(std::span<const Dot> dots, const std::function<void()>& meanwhile) override;
  void wait(int pending) override;

 private:
  /// What a thread multiplies at one k.
  struct Factors {
    ir::Values rows, columns;
  };

  void multiply(const Dot& dot, const std::function<void()>& meanwhile);
  Expr stagedLeft(const Dot& dot);
  void addProducts(ir::Values& sums, const Factors& factors);
  void addHeldProducts(ir::Values& sums);

  Thread& thread_;
  ir::Function& f_;
  Expr longSums_;  ///< The tile of a Float32 GEMM whose steps are not waited for one by one
  Factors held_;   ///< Slots, if that GEMM puts off its last k; zeros while none is due
};

}  // namespace smalti::internal::codegen
