#pragma once

// The passes that prepare a graph for fusion. Each keeps what the graph computes, may leave dead or
// misordered values for tidy(), and takes time about linear in the graph.

#include <limits>
#include <string>
#include <vector>

#include "engine/compiler/passes/analysis/regime.h"
#include "engine/support/settings.h"
#include "ops/graph/graph.h"

namespace smalti::internal::engine {

/// The types in which matmuls are computed.
struct Arithmetic {
  bool mmaUnits = false;  ///< A GPU, on which 16-bit operands are worth having
  ElementType precision = ElementType::Float32;
  bool multipliesBytes = false;  ///< Whether quantised matmuls are faster in integers
  bool multipliesFloat8 = false;
  WideNodes wide;
  bool float32AlongK = false;  ///< Whether Float32 matmuls are faster so, even after a copy
  /// Whether the MMA unit takes subnormal 16-bit operands as zero. It then gets them only if the
  /// user asks for a 16-bit precision.
  bool flushesSubnormals = false;
  int processors = 1;         ///< The threads of a CPU, or the SMs of a GPU
  int vectorBytes = 64;       ///< Of a CPU
  bool warpgroupMma = false;  ///< It takes a left operand transposed, or with a halo
  bool halfMma = false;       ///< Whether there are tensor cores for 16-bit floats

  /// For a Contract, Conv or Attention of type `type`.
  ElementType operandType(ElementType type) const {
    if (!mmaUnits || (flushesSubnormals && precision == ElementType::Float32))
      return computeType(type);
    return type == ElementType::Float32 ? precision : type;
  }
  /// For this one, which may be among the wide nodes, or have Float32 sums of 16-bit operands.
  ElementType operandType(const Graph& graph, const Value& matmul) const;
};

/// Why each fusion that was considered did not happen.
using Refusals = std::vector<std::string>;

/// Runs the passes below in order, verifying the graph after each, and returns the names of those
/// that ran. Stopping after `limit` of them finds by bisection the one that breaks a model.
std::vector<std::string> runPasses(Graph& graph, const Arithmetic& arithmetic, Regime& regime,
                                   Refusals& refusals, int limit = std::numeric_limits<int>::max());

/// Cuts a Map of very many operands, a long sum or concatenation, into a tree of smaller ones.
void splitWideMaps(Graph& graph);

/// Makes one Load of each roll, which ONNX spells as two slices of one value concatenated.
void recogniseRolls(Graph& graph);

/// Inlines views, uniform constants and cheap functions of position into their readers, merges
/// equal values, and shrinks a Map to the dimensions along which it varies.
void simplify(Graph& graph);

/// Sets Numerics::exact, and fences the operations in such values with Op::Exact. A value that has
/// the mark already is taken to reach a discontinuous operator outside the graph.
void markExactValues(Graph& graph);

/// Computes the values that depend on constants alone. A Map that gives the weights of a matmul is
/// inlined there instead, so that the only copy made is the one a template packs.
void foldConstants(Graph& graph);

/// Makes a batched Contract, a grouped GEMM, of each Reduce in which many rows are multiplied by
/// matrices that they pick, as in a mixture of experts.
void groupExperts(Graph& graph, const Arithmetic& arithmetic, Regime& regime);

/// Replaces each Scan, Sort and Scatter by an algorithm that suits the device.
void expandOrdering(Graph& graph, const Arithmetic& arithmetic, Regime& regime);

/// Turns Contract, pointwise chain, softmax, Contract into one Attention.
void recogniseAttention(Graph& graph, const Arithmetic& arithmetic, Refusals& refusals);

/// Gives each value the simplest primitive that expresses it: a Conv loses the taps that read only
/// padding, one whose windows tile its input is a Contract, and a Reduce or Contract over one
/// element is a Map. A Contract gets its constant on the right, and counts as rows the batch axes
/// that its right operand ignores. On a GPU, a large batch of tiny matmuls is a Reduce.
void normalisePrimitives(Graph& graph, const Arithmetic& arithmetic);

/// Where the MMA unit multiplies float8e4m3fn, stores each value that is rounded to it as codes.
void holdFloat8AsCodes(Graph& graph, const Arithmetic& arithmetic);

/// Sets Numerics::wide on each matmul whose weights would overflow the precision.
void spareHugeWeights(Graph& graph, const Arithmetic& arithmetic);

/// Folds constant scales and shifts of a matmul's columns into its weights and bias.
void foldScales(Graph& graph, const Arithmetic& arithmetic);

/// Makes one GEMM of two whose results are only added, as a block's last and its downsample are.
void mergeSummedGemms(Graph& graph, const Arithmetic& arithmetic, Regime& regime);

/// On a CPU, makes a GEMM and a sum over taps of the Convs of one input, if they have few
/// features and many channels.
void sumTapsLast(Graph& graph, const Arithmetic& arithmetic);

/// Inlines into an Attention of one query the Maps that lead to its operands: the concatenation of
/// a cache with a new key, and rotary embeddings.
void inlineCaches(Graph& graph);

/// Merges the Contracts that project one operand for attention into one, read in slices.
void mergeProjections(Graph& graph);

/// Splits a Contract by weights whose two halves only Maps read, as in a GEGLU, so that those can
/// be epilogues. So too one of queries, keys and values, if some of them are quantised.
void splitProjections(Graph& graph);

/// Stores as a UInt8 what a model quantises to an Int8 with the lowest zero point, as it does after
/// a ReLU. Its zero is then the byte zero.
void preferUnsignedBytes(Graph& graph);

/// Makes each matmul of dequantised bytes by dequantised weights one of integers.
void multiplyInIntegers(Graph& graph, const Arithmetic& arithmetic);

/// On a GPU, takes the zero points out of such a matmul, and leaves it bare bytes by Int8 weights.
void feedBytes(Graph& graph, const Arithmetic& arithmetic);

/// Makes each matmul of dequantised float8e4m3fn operands one of their codes, and so an Attention's
/// product of queries and keys.
void multiplyInFloat8(Graph& graph, const Arithmetic& arithmetic);

/// Takes the division of a QuantizeLinear that follows a matmul into the scales before it.
void foldRequantisation(Graph& graph);

/// Inlines a Map into the Maps and Reduces that read it, where that repeats no costly work.
void inlineMaps(Graph& graph);

/// Computes the parts of bodies that depend on constants alone.
void foldSubexpressions(Graph& graph);

/// Keeps 4-bit weights, and 8-bit ones in blocks, as codes. Where a GPU multiplies them by many
/// rows without 16-bit tensor cores, a kernel unpacks them in each run.
void keepWeightsPacked(Graph& graph, const Arithmetic& arithmetic, Regime& regime);

/// On a CPU, stores the Float32 scales of such weights as bfloat16s, if that changes none of them.
void narrowScales(Graph& graph, const Arithmetic& arithmetic);

/// Gives each output port a copy of its own, which frees the layout and type of the original.
void isolateOutputs(Graph& graph);

/// Sets Value::layout: what the matmuls want, and elsewhere what a value's largest operand has.
void chooseLayouts(Graph& graph);

/// Rewrites a Conv whose channels are too few for an MMA unit, as an image's are, into one over
/// a rearranged copy of its input.
void widenChannels(Graph& graph, const Arithmetic& arithmetic);

/// Stores the Float32 values downstream of a matmul in the type of its operands.
void narrowStorage(Graph& graph, const Arithmetic& arithmetic);

/// Folds a layer or RMS norm of a 16-bit value into the matmuls that read it, leaving only its
/// statistics.
void foldNorms(Graph& graph, const Arithmetic& arithmetic);

/// Copies each operand of a matmul that TMA could not fetch into a form that it can.
void stageOperands(Graph& graph, const Arithmetic& arithmetic);

/// Gives each long Attention the KeyRanges that its mask leaves.
void findKeyRanges(Graph& graph, const Arithmetic& arithmetic);

/// Reduces in two steps the rows that are too few to fill the device, or that lie interleaved.
void splitReductions(Graph& graph, const Arithmetic& arithmetic, Regime& regime);

/// Makes a multiply-add of each sum with a product that nothing else reads.
void fuseMultiplyAdds(Graph& graph);

}  // namespace smalti::internal::engine
