#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "ops/graph/primitives.h"
#include "ops/types/tensor.h"

namespace smalti::internal::inline ops {

/// A position in Graph::values, and the id of the Loads that read it.
using ValueId = int;

struct Input {};

struct Constant {
  Tensor tensor;
};

using Definition = std::variant<Input, Constant, Map, Reduce, Contract, Conv, Attention, Scan, Sort,
                                Scatter, RoutineCall>;

/// What a value permits, beyond what its expressions say. docs/reference/numerics.md states the
/// contract.
struct Numerics {
  /// It could be exact where it reaches a discontinuous operator, so it is computed as written.
  bool exact = false;
  /// It is a matmul that an operator uses inside, not one of the model's own GEMMs or
  /// convolutions, so no precision narrows its operands.
  bool wide = false;
  /// Its 16-bit type is the engine's choice and not the model's, so an overflow is an error.
  bool narrowed = false;
  /// It is only a copy of a matmul's operand, in the type to which the matmul would round it.
  bool staged = false;
  /// It holds partial sums, which stay wide and keep their layout. Those of a Reduce lie along its
  /// last axis, and only their total matters, so a kernel may cut the rows anywhere else.
  bool partial = false;
  /// It is a matmul by 4- or 8-bit weights whose model lets it round its left operand to Int8s,
  /// with a scale for each block along K.
  bool roundsToBytes = false;
  bool operator==(const Numerics&) const = default;
};

/// A tensor and how it is computed.
struct Value {
  ElementType type;
  Shape shape;
  Definition definition;
  /// The model's nodes that this stands for, as messages spell them: `Conv "stem"`.
  std::vector<std::string> origins;
  /// The dimensions as memory holds them, outermost first; empty for row-major. The logical shape
  /// never changes for it.
  std::vector<int> layout;
  Numerics numerics;
};

/// A named input or output.
struct Port {
  std::string name;
  ValueId value;
};

/// A condition on the symbols that the model assumes, checked before a run at new sizes.
struct Requirement {
  Expr condition;
  std::string message;
};

struct Graph {
  /// Each value loads only from earlier ones.
  std::vector<Value> values;
  /// Every dimension of an input is a constant or a bare symbol; no other symbols exist.
  std::vector<Port> inputs;
  /// One value may be listed twice, or be an input or a constant.
  std::vector<Port> outputs;
  std::vector<Requirement> requirements;
  /// A Squeeze without axes took some size not to be 1. Inputs that make it 1 need another graph.
  bool assumesRank = false;

  const Value& operator[](ValueId id) const { return values[id]; }
  Value& operator[](ValueId id) { return values[id]; }
  ValueId add(Value value);
  /// A Load of one element of a value.
  Expr at(ValueId id, Exprs indices) const;
};

/// Calls `visitor` on each expression of a definition that may hold Loads.
void forEachBody(Definition& definition, const std::function<void(Expr&)>& visitor);
void forEachBody(const Definition& definition, const std::function<void(const Expr&)>& visitor);

/// The distinct values that a definition loads from, in order of first use.
std::vector<ValueId> operandsOf(const Definition& definition);

/// The axes that a definition sums or reduces over.
Exprs innerAxesOf(const Definition& definition);

/// What `load` reads, given that its value is a Map: the body at the load's indices, under its
/// mask.
Expr inlineLoad(const Graph& graph, const Expr& load);

/// Drops the values that no output needs, inputs aside, and puts the rest in dependency order. A
/// pass may therefore append a value and refer to it from an earlier one, as long as it ends here.
void tidy(Graph& graph);

/// Throws an Internal error that names the first value to break a rule of this file or of
/// primitives.h.
void verify(const Graph& graph);

std::string toString(const Graph& graph);

}  // namespace smalti::internal::inline ops
