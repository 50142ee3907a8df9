#pragma once

// Runs tile programs on this machine without the engine.

#include "codegen/backends/compile.h"
#include "ops/expr/index_algebra.h"

namespace smalti::internal::codegen::tests {

/// The named targets whose code this machine can run: AArch64, under QEMU, and then its own from
/// the oldest to the newest.
std::vector<Target> runnableTargets();

/// AArch64 with the dot products of bytes and of bfloat16s.
Target laterArmTarget();

/// One-dimensional, with every bit set, and ending where an unmapped page begins. If it is of whole
/// pages, it also begins where one ends.
Tensor guardedTensor(ElementType type, int64_t elements);

/// A program with its weights packed and its code loaded.
class HostRun {
 public:
  /// `buffers` are the kernel's.
  HostRun(const Program& program, const Target& target, std::vector<Tensor> buffers,
          const SymbolValues& sizes = {});

  /// Runs the tasks, the last one first.
  Fault run();

 private:
  std::string name_;
  std::string object_;
  bool emulated_;
  std::vector<Tensor> buffers_;
  Tensor scratch_;
  Tensor fault_{ElementType::UInt32, {1}};
  std::vector<Tensor> arguments_;
  std::vector<int64_t> symbols_;
  int64_t tasks_;
};

/// Computes `body` with generated code, at each position of `inputs`. It loads them by their
/// position in that list, at `position`, which is `axis(0, length)`.
Tensor mapOnHost(const Target& target, ElementType type, const Expr& body, const Expr& position,
                 std::vector<Tensor> inputs, Fault* fault = nullptr);

}  // namespace smalti::internal::codegen::tests
