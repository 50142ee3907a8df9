#pragma once

#include "codegen/kernel/kernel.h"
#include "engine/runtime/executor/launches.h"

namespace smalti::internal::engine {

/// How floats were made into the bytes of a tensor. The least error can move such a byte one step.
enum class Quantised { No, ToIntegers, ToFloat8 };

/// Where `actual` first departs from `expected` by more than reordering a sum of `operandType`
/// products can explain, in words; empty if nowhere.
std::string findMismatch(const Tensor& actual, const Tensor& expected, ElementType operandType,
                         Quantised quantised = Quantised::No);

/// Compares what programs for one step write with what the step's own program writes.
class OutputChecker {
 public:
  /// Runs the step's own launch.
  OutputChecker(const Workbench& bench, const codegen::Kernel& kernel, size_t step);

  /// Runs `launch`, and says how its outputs differ; empty if they agree.
  std::string check(const Launch& launch) const;

  /// Leaves the buffers as if the step had run once and nothing else had.
  void restore() const;

 private:
  struct Watched {
    std::byte* address;
    Memory original;  ///< Other steps may have written parts of it
    Memory poison;    ///< Shows the elements that a program fails to write
    Tensor expected;
    Tensor actual;
    Quantised quantised;
  };

  void runPoisoned(const Launch& launch, Tensor Watched::* destination) const;

  const Workbench& bench_;
  size_t step_;
  ElementType operandType_;
  std::vector<Watched> outputs_;
};

}  // namespace smalti::internal::engine
