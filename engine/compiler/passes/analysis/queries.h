#pragma once

// Small questions about graphs and expressions that the passes and the planner share.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ops/expr/expr_queries.h"
#include "ops/graph/graph.h"

namespace smalti::internal::engine {

template <class Primitive>
bool is(const Value& value) {
  return std::holds_alternative<Primitive>(value.definition);
}

/// A Contract, Conv or Attention.
bool isMatmul(const Value& value);

/// The operands that a matmul rounds, and the weights of a recurrence; none for any other value.
Exprs factorsOf(const Definition& definition);

/// The parts of a Contract or a Conv.
struct MatmulParts {
  Expr* left;
  Expr* right;
  Expr* bias;
  Exprs columns;
  Exprs rows;            ///< Along which the left operand's scale may vary
  Exprs depth;           ///< Of the right operand
  bool grouped = false;  ///< A Conv of several groups
};

std::optional<MatmulParts> matmulPartsOf(Definition& definition);

/// What `load` combines at `position`, if it reads a Reduce by `combiner` along one such axis.
Expr reducedTermOf(const Graph& graph, const Expr& load, Combiner combiner, const Expr& position);

/// A RoutineCall: no pass sees how it is computed, and it stays row-major.
bool isOpaque(const Value& value);

/// Whether the kernel that computes it can go on to compute its readers.
bool takesEpilogue(const Value& value);

bool readsMatmul(const Graph& graph, const Value& value);

/// The type of the left operand of a Contract or Conv, if that is bytes which it widens itself.
std::optional<ElementType> byteOperandOf(const Value& value);

/// Whether an Int32 is a loaded byte, less a zero point of the same type or none.
bool isCentredByte(const Expr& value);

/// A QuantizeLinear to bytes, or any other Map that rounds floats to them.
bool quantises(const Value& value);

/// A DequantizeLinear of bytes, which is a few instructions.
bool dequantises(const Graph& graph, const Value& value);

/// An Attention of one query, and a Contract of a few rows with large weights: a decode step.
bool isDecodeAttention(const Value& value);
bool isGemvShaped(const Graph& graph, const Value& value);

Expr elementsOf(const Value& value);

/// How messages refer to a value.
std::string labelOf(const Graph& graph, ValueId id);

void addOrigins(Value& value, const std::vector<std::string>& origins);

/// Stands for an output port among a value's readers.
constexpr ValueId outputPort = -1;

/// The distinct readers of each value, in order.
using Readers = std::vector<std::vector<ValueId>>;
Readers readersOf(const Graph& graph);

/// The size of an expression written out in full, with no sharing.
double treeSize(const Expr& root);

/// Whether an expression is within the limit up to which inlining may grow one.
bool isManageable(const Expr& root);

/// Whether it has no division and no transcendental function of floats.
bool isCheap(const Expr& root);

/// Whether every Load in it reads a Constant.
bool overConstants(const Graph& graph, const Expr& root);

/// Whether those are floats too, and not the codes of quantised weights.
bool hasFloatWeights(const Graph& graph, const Expr& root);

/// Gives the tensors of a graph's Constants.
std::function<Tensor(int)> constantsOf(const Graph& graph);

/// Whether it has no symbol, not even in the extent of an axis.
bool isStatic(const Expr& root);

/// A Map that rotates dimensions of its operand. Nothing is inlined into one, nor is it inlined:
/// the planner can invert a rotation and a reshape in turn, but not once their digits are mixed.
bool isRoll(const Value& value);

/// The Load of the largest value that is not a Constant, if there is one.
Expr largestLoad(const Graph& graph, const Expr& root);

/// Whether it reads an Input of the graph, whose channels are not innermost.
bool readsAnInput(const Graph& graph, const Conv& conv);

/// A Conv of one group as a GEMM, given that it has no dilation and never reads its padding.
Contract asContract(const Graph& graph, const Conv& conv);

/// Whether replacing `load` by `element` keeps the range checks of its indices.
bool keepsChecks(const Expr& load, const Expr& element);

}  // namespace smalti::internal::engine
