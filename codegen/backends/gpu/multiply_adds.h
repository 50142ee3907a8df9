#pragma once

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// One task's Dots, where no MMA unit takes them: each thread multiplies out of shared memory.
///
/// A Dot need not be done before it is waited for. So in a long product the last depth of a step is
/// multiplied during the next step, while that one's first operands are on their way:
///
///   barrier | load 0 | multiply 15 | load 1 | multiply 0 | ... | load 15 | multiply 14 | barrier
class MultiplyAdds {
 public:
  explicit MultiplyAdds(Thread& thread);

  /// `meanwhile` is called once, where it delays the multiply-adds least.
  void start(const Dot& dot, const std::function<void()>& meanwhile);
  /// For a WaitForDots that leaves none pending.
  void finish();

 private:
  /// What a thread multiplies at one depth.
  struct Factors {
    ir::Values rows, columns;
  };

  Expr stagedLeft(const Dot& dot);
  void addProducts(ir::Values& sums, const Factors& factors);
  void addHeldProducts(ir::Values& sums);

  Thread& thread_;
  ir::Function& f_;
  Expr longSums_;  ///< The tile of a Float32 product whose steps are not waited for one by one
  Factors held_;   ///< Slots, if that product puts off its last depth; zeros while none is due
};

}  // namespace smalti::internal::codegen
