#pragma once

// How one stage of a kernel takes the results of another without going through memory.

#include "codegen/target/target.h"
#include "codegen/templates/common/access.h"

namespace smalti::internal::codegen {

/// For the axes and Variables that joining stages makes: above any stage's, and below a program's.
constexpr int firstJoinedId = 800;

/// Whether `consumer` loads anything that `producer` stores.
bool feeds(const Stage& producer, Stage consumer);

/// The same for what a template has made of the consumer: these expressions and outputs.
bool feeds(const Stage& producer, Exprs expressions, const std::vector<Output>& outputs);

/// Gives `readers` the value of the producer's `output`, rounded as its store would round it, in
/// place of their loads of that very element.
void forward(const Stage& producer, const Output& output, std::vector<Output>& readers);

/// Whether a stage has 16-bit operands on a GPU with warpgroup MMA, as most such kernels need.
inline bool isHalfOnWarpgroups(const Stage& stage, const Target& target) {
  return target.warpgroupMma && stage.operandType != computeType(stage.operandType);
}

/// Whether no output has more than 16 bits' worth of accuracy. Statistics of 16-bit values are no
/// better than those, however they are stored.
bool hasNarrowResults(const Stage& stage, const std::vector<Output>& outputs);

/// `stage` without the outputs that have no memory.
Stage withoutOnChipOutputs(Stage stage);

/// A consumer stage that sums its producer's results while they are in registers, put on the
/// producer's axes: bias + the sum over `summed` of element * weight. It is a second matmul, which
/// sums the first one's columns, or the pooling of a convolution, which sums its pixels.
struct TrailingSum {
  Expr element;  ///< Over the producer's axes and its `result`
  Exprs summed;  ///< Some of the producer's axes
  Expr column;   ///< A new axis; of extent one in a pooling
  Expr weight;   ///< Over `summed` and `column`, and constants alone; one in a pooling
  Expr bias;     ///< Over `column`
  Expr result;   ///< A Variable
  std::vector<Output> outputs;  ///< Over `column` and the axes that are not summed
  Buffer through;  ///< Where the producer stores `element`, which says how it is rounded
  Expr stored;     ///< In a pooling, a Variable for the element as it is stored
  Expr term;       ///< What a pooling adds up: `stored`, or that dequantised
};

/// The Contract `consumer`, which keeps the producer's `rows` and sums over its `columns`. Nothing
/// unless it reads each of the producer's results exactly where that is stored.
std::optional<TrailingSum> matmulAfter(const Stage& producer, const Exprs& rows,
                                       const Exprs& columns, const Stage& consumer);

/// The same for a Conv, and Reductions that only sum each plane of one of its outputs.
std::optional<TrailingSum> poolingAfter(const Stage& conv, const Stage& pooling);

/// What may share a kernel with a depthwise Conv, or with a pooling over windows.
struct Neighbours {
  /// A matmul whose one output is the windows' input, as [image, lines, columns, channels].
  std::optional<Stage> producer;
  std::optional<TrailingSum> pooling;
};

/// Whether the producer's one output stays on chip, is a matrix of `rows` by `columns`, and is
/// loaded by the later stages only with `read`.
bool handsOverMatrix(const Kernel& kernel, const Exprs& rows, const Exprs& columns,
                     const Expr& read);

/// The output axis of each window.
Exprs pixelAxesOf(const Conv& conv);

/// Its input, if that is a plain load of an image with so many channels, which vary fastest.
Expr imageLoadOf(const Conv& conv, const Expr& channels);

}  // namespace smalti::internal::codegen
