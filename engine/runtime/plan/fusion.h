#pragma once

// What plans, messages and reports know of a fused graph. It holds no kernel's body.

#include "ops/expr/index_algebra.h"
#include "ops/graph/graph.h"

namespace smalti::internal::engine {

struct KernelOutline {
  /// A buffer that is not handed over on chip.
  struct Buffer {
    ValueId value;
    ElementType type;
    Expr elements;
    bool isConstant;
    bool isStored;
  };

  std::vector<Buffer> buffers;
  /// The most elements that it reads of any one: a gather reads little of its table.
  Expr mostReads;
  Expr operations;
  Expr localBytes;  ///< Of a routine's arrays, which a program has at its bucket's limits
  ElementType operandType;
  /// Whether it is a matmul, a convolution or the like, whose operands a precision rounds.
  bool multiplies;
  bool overwrites;  ///< As Step has it
  /// The model's nodes in it.
  std::vector<std::string> origins;
  /// For summaryOf, with a "#" for each of the sizes.
  std::string summary;
  Exprs sizes;
};

/// One way in which a graph is fused. A graph may have several, each for some of its sizes.
struct Fusion {
  size_t values = 0;
  std::vector<ValueId> ports;  ///< The inputs, and then the outputs
  std::vector<KernelOutline> kernels;
  /// Why each join that was considered did not happen.
  std::vector<std::string> refusals;
};

/// The least that any program for a kernel must do.
struct KernelCost {
  int64_t operations;
  int64_t bytes;
};

KernelCost costOf(const KernelOutline& kernel, const SymbolValues& symbols);

/// One line: "Contract float16 batch=1 M=128 N=768 K=3072 buffers=3".
std::string summaryOf(const KernelOutline& kernel, const SymbolValues& symbols);

/// A kernel's origins, cut short for a message.
std::string briefly(std::span<const std::string> origins);

}  // namespace smalti::internal::engine
