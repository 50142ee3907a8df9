#pragma once

// A segment is a stretch of a script compiled as one graph, for the slots' contents that fit a
// pattern. Every number in the pattern is a constant or a symbol:
//
//   slot 4   float32[1,192,size0]       an input of the graph
//   slot 9   int64[2] = {192, size1}    read by the host, and built into the graph's shapes
//
// With the graph's requirements, that is the segment's guard.

#include "engine/runtime/code/graph_code.h"
#include "engine/runtime/executor/tensor_view.h"
#include "engine/runtime/host_ops/content.h"

namespace smalti::internal::engine {

/// The slots of a run that has come to a segment.
class Operands {
 public:
  /// Nothing unless the slot holds a tensor. Its data may be yet to be written.
  virtual std::optional<TensorView> viewOf(SlotId slot) const = 0;
  /// In host memory, for the time of the run. This is where the host waits for a GPU.
  virtual SlotTensor elementsOf(SlotId slot) = 0;
  /// Throws an InvalidInput error unless the slot holds a tensor.
  virtual Provenance provenanceOf(SlotId slot) const = 0;

  /// Of the first `count` slots, which hold tensors: a model's inputs.
  std::vector<TensorView> firstViews(size_t count) const {
    std::vector<TensorView> views;
    for (SlotId slot = 0; slot < count; ++slot) views.push_back(*viewOf(slot));
    return views;
  }

 protected:
  ~Operands() = default;
};

/// What a segment assumes about one slot.
struct Assumption {
  SlotId slot;
  ElementType type;
  int rank;
  bool byValue;
  /// The sizes and then, if it is read by value, the elements: constants, and symbols with a sign.
  Exprs pattern;
  /// Those numbers in the run that made the segment.
  Integers example;
  const SmallFormat* format = nullptr;  ///< Of its Provenance in that run
};

/// A tensor that a segment leaves behind: an output of the graph, a constant, or else integers that
/// follow from the symbols.
struct Leftover {
  int output = -1;
  std::optional<Tensor> constant;
  Exprs elements;
  ElementType type;
  Shape shape;
  Provenance provenance;
};

/// A slot's new content: another's old one, a tensor, a sequence of them, or nothing.
struct Result {
  SlotId slot;
  SlotId source = noSlot;
  bool isSequence = false;
  std::vector<Leftover> pieces;
};

struct Segment {
  std::vector<Assumption> operands;
  std::vector<Requirement> requirements;
  /// For each input of the graph, its slot; or noSlot for an empty one that only binds a symbol.
  std::vector<SlotId> inputs;
  /// Null if the host can work out every result.
  std::shared_ptr<const GraphCode> graph;

  /// Whether it ends the script, and the graph's outputs are the model's. Any that follow those
  /// are for GraphTraits::placer.
  bool givesOutputs = false;
  /// Otherwise, what it leaves in the slots,
  std::vector<Result> results;
  /// the slots whose old contents it may leave unwanted,
  std::vector<SlotId> consumed;
  /// and the instruction that follows.
  int next = 0;

  /// Whether the model may prefer another for some runs that this admits: a prefill's admits a
  /// decode step.
  bool yields = false;
  /// As it was traced, for the tools that interpret it. A model that is one graph does not keep it,
  /// and no store does.
  Graph source;

  /// Whether the guard holds. If so `symbols` has their values.
  bool admits(Operands& given, SymbolValues& symbols) const;
  /// Whether it can do the run that `other` was made for.
  bool supersedes(const Segment& other) const;
  /// The operands' numbers, which decide the guard and the symbols. Shapes are left out where
  /// nothing but the graph depends on them. False if an operand has another type or rank.
  bool spellCase(Operands& given, Integers& numbers) const;
};

/// Appends a tensor's numbers, as Assumption::example spells them.
void spell(Operands& given, SlotId slot, bool byValue, Integers& numbers);

/// The tensor that the example spells. Unless it is read by value, it has no data.
Tensor exampleOf(const Assumption& operand);

/// Throws the error that names the input for which a whole model's graph is not made.
[[noreturn]] void refuseInputs(const Graph& graph, const Operands& operands);

/// Larger numbers are sentinels, such as the open end of a slice, or the bits of a float.
constexpr int64_t largestSize = int64_t{1} << 29;

}  // namespace smalti::internal::engine
