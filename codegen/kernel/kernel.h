#pragma once

// A Kernel is one launch: a list of stages, which means the same as running them one after another.
// A stage has at most one anchor, and the stores that follow from it. The group planner makes
// kernels of one stage, and the merger joins them where a template accepts the result.
//
// Layouts are already applied: every Load has one index, an offset in elements, and its id is a
// position in `buffers`. Equal layers therefore give equal expressions.
//
//   relu(x @ w + bias + skip), with i < rows, j < 768, k < 3072:
//     anchor  Contract m {i} n {j} k {k}: %0[i*3072+k] * %1[k*768+j] + %2[j]
//     store   %4[i*768+j] = maximum(result + %3[i*768+j], 0)
//
// Any operand may be any expression. One that is a strided load runs fastest, and one over
// constants alone is computed once, in the arrangement that the template wants.

#include <string>
#include <variant>
#include <vector>

#include "ops/graph/graph.h"

namespace smalti::internal::codegen {

/// Every buffer starts on a multiple of this many bytes.
constexpr int bufferAlignment = 16;

/// Where the zeros of a matmul's or a convolution's weights lie.
enum class Sparsity : uint8_t {
  Dense,
  Pruned,  ///< More of them than chance gives
  /// Two in every four along K, and a weight other than zero at each K in each tile of N.
  TwoInFour,
};

struct Buffer {
  ValueId value;     ///< In the graph that the kernel came from
  ElementType type;  ///< As stored
  Expr elements;
  bool constant = false;
  /// Whether it holds Float16s that the model declares, which may overflow as a mask does.
  bool mayOverflow = false;
  bool partial = false;  ///< As in Numerics
  /// Only this kernel's stages use it, so it has no memory: the template hands it over on chip.
  bool onChip = false;
  Sparsity sparsity = Sparsity::Dense;
  bool operator==(const Buffer&) const = default;
};

struct Output {
  int buffer;
  Expr offset;  ///< Different at each point of the axes that it contains
  Expr value;
  bool operator==(const Output&) const = default;
};

/// No anchor: each output is computed at every point of the stage's axes.
struct Pointwise {
  bool operator==(const Pointwise&) const = default;
};

/// A chain of reductions over the same inner axes at every point of the stage's axes: a norm, a
/// softmax, a pooling. An output whose offset contains an inner axis is stored along the row.
struct Reductions {
  struct Step {
    Combiner combiner;
    Expr body;    ///< May use the results of earlier steps
    Expr result;  ///< A Variable without indices
    bool operator==(const Step&) const = default;
  };
  Exprs inner;
  std::vector<Step> steps;
  bool operator==(const Reductions&) const = default;
};

/// A built-in routine writes its own value: the stage's one output only names the buffer. A user's
/// with several outputs has no epilogue, and the value of its output k is the Variable k + 1.
using Anchor = std::variant<Pointwise, Reductions, Contract, Conv, Attention, RoutineCall>;

struct Stage {
  /// All of its kernel's, so that a template can be given the stage alone.
  std::vector<Buffer> buffers;
  /// For a Contract, Conv or Attention, the axes of its value.
  Exprs axes;
  Anchor anchor;
  /// A Variable without indices that stands for the value of a Contract, Conv or Attention.
  Expr result;
  /// The type to which such an anchor may round its operands; it accumulates in `result`'s type.
  /// For a matmul of bytes, that of the left one.
  ElementType operandType = ElementType::Float32;
  /// Only later stages load from these buffers.
  std::vector<Output> outputs;
  /// Those of the anchor's value; but `narrowed` says that the precision is Float16.
  Numerics numerics;

  template <class Primitive>
  bool is() const {
    return std::holds_alternative<Primitive>(anchor);
  }
  bool stores(int buffer) const;
  bool operator==(const Stage&) const = default;
};

struct Kernel {
  std::vector<Stage> stages;
  std::vector<std::string> origins;

  const std::vector<Buffer>& buffers() const { return stages.front().buffers; }
  bool stores(int buffer) const;
  /// The first Contract, Conv or Attention, or else the first stage.
  const Stage& mainStage() const;
};

/// The kernel of `stages`, whose buffers may differ. It has only those that they use.
Kernel kernelOf(std::vector<Stage> stages, std::vector<std::string> origins);

/// Calls `visitor` on each expression that may hold Loads.
void forEachExpression(Stage& stage, const std::function<void(Expr&)>& visitor);

/// An element as it would be loaded after a store in `type`: rounded, if that has 16 bits. Where
/// the type is the engine's choice only a store reports an overflow, so none happens here.
Expr asStored(ElementType type, bool mayOverflow, const Expr& element);

/// That of the first buffer which `weights` load from and which is not dense.
Sparsity sparsityOf(const Stage& stage, const Expr& weights);

/// Throws an Internal error if `kernel` breaks a rule of this file.
void verify(const Kernel& kernel);

/// "Contract", say.
std::string_view nameOf(const Anchor& anchor);
std::string toString(const Kernel& kernel);

/// The operations of its anchors, with a multiply-add as two.
Expr arithmeticOf(const Kernel& kernel);

}  // namespace smalti::internal::codegen
