#pragma once

// A Kernel is what the fusion planner hands to a template: at most one anchor, and the stores
// that follow from it. Layouts are already applied: every Load has one index, an offset in
// elements, and its id is a position in `buffers`. Equal layers therefore give equal expressions.
//
//   relu(x @ w + bias + skip), with i < rows, j < 768, k < 3072:
//     anchor  Contract rows {i} columns {j} depth {k}: %0[i*3072+k] * %1[k*768+j] + %2[j]
//     store   %4[i*768+j] = maximum(result + %3[i*768+j], 0)
//
// Any operand may be any expression. One that is a strided load runs fastest, and one over
// constants alone is computed once, in the arrangement that the template wants.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ops/graph/graph.h"

namespace smalti::internal::codegen {

/// Every buffer starts on a multiple of this many bytes.
constexpr int bufferAlignment = 16;

struct Buffer {
  ValueId value;     ///< In the graph that the kernel came from
  ElementType type;  ///< As stored
  Expr elements;
  bool constant = false;
  /// Whether it holds Float16s that the model declares, which may overflow as a mask does.
  bool mayOverflow = false;
};

struct Output {
  int buffer;
  Expr offset;  ///< Different at each point of the axes that it contains
  Expr value;
};

/// No anchor: each output is computed at every point of the kernel's axes.
struct Pointwise {};

/// A chain of reductions over the same inner axes at every point of the kernel's axes: a norm, a
/// softmax, a pooling. An output whose offset contains an inner axis is stored along the row.
struct Reductions {
  struct Step {
    Combiner combiner;
    Expr body;    ///< May use the results of earlier steps
    Expr result;  ///< A Variable without indices
  };
  Exprs inner;
  std::vector<Step> steps;
};

/// A Recurrence writes its own value: the kernel's one output only names the buffer. A Custom
/// with several outputs has no epilogue, and the value of its output k is the Variable k + 1.
using Anchor = std::variant<Pointwise, Reductions, Contract, Conv, Attention, Recurrence, Custom>;

/// A second sum, which takes the results of a Contract or Conv while they are still on chip:
/// bias + the sum over `summed` of element * weight. It is either another matmul, which sums the
/// first one's columns, or the pooling of a depthwise Conv, which sums its pixels.
struct Sequel {
  Expr element;  ///< Over the kernel's axes and its `result`
  Exprs summed;  ///< Some of the kernel's axes
  Expr column;   ///< A new axis; of extent one in a pooling
  Expr weight;   ///< Over `summed` and `column`, and constants alone; one in a pooling
  Expr bias;     ///< Over `column`
  /// A Variable. The outputs that contain it range over `column` and the axes not summed.
  Expr result;
};

/// A matmul whose results are never stored. The anchor is a depthwise Conv or a pooling, and finds
/// them on chip when it loads from `output`'s buffer, which is [image, lines, columns, channels].
struct Prequel {
  Exprs axes;
  Anchor anchor;  ///< A Contract or Conv
  Expr result;
  Output output;
};

struct Kernel {
  std::vector<std::string> origins;
  std::vector<Buffer> buffers;
  /// For a Contract, Conv or Attention, the axes of its value.
  Exprs axes;
  Anchor anchor;
  /// A Variable without indices that stands for the value of a Contract, Conv or Attention.
  Expr result;
  /// The type to which such an anchor may round its operands; it accumulates in `result`'s type.
  /// For a matmul of bytes, that of the left one.
  ElementType operandType = ElementType::Float32;
  /// No buffer is both loaded and stored.
  std::vector<Output> outputs;
  // Fusion sets these four only for a target that has a template for them.
  std::optional<Sequel> sequel;
  std::optional<Prequel> prequel;
  /// Sums over a Contract's depth, for each row, of functions of its left operand alone: the
  /// statistics of a norm. An output that does not contain `result` ranges over the rows.
  std::vector<Reductions::Step> rowSums;
  /// Whether a Contract's weights are known to have two zeros in every four along the depth, and
  /// a weight other than zero at each depth in each tile of columns.
  bool sparse = false;
  /// Those of the anchor's value; but `narrowed` says that the precision is Float16.
  Numerics numerics;
};

/// Calls `visitor` on each expression that may hold Loads.
void forEachExpression(Kernel& kernel, const std::function<void(Expr&)>& visitor);

/// Whether an output is of the sequel's results rather than the anchor's.
bool isOfSequel(const Kernel& kernel, const Output& output);

/// Whether a buffer is the prequel's, and so takes no memory.
bool isOnChip(const Kernel& kernel, int buffer);

/// The prequel as a kernel of its own, with the same buffers.
Kernel prequelOf(const Kernel& kernel);

/// Throws an Internal error if `kernel` breaks a rule of this file.
void verify(const Kernel& kernel);

std::string toString(const Kernel& kernel);

/// The operations of its anchor, with a multiply-add as two.
Expr arithmeticOf(const Kernel& kernel);

}  // namespace smalti::internal::codegen
