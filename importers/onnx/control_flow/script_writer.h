#pragma once

// Turns a model's nodes into a Script: functions are expanded, and subgraphs become jumps.

#include "importers/onnx/control_flow/script.h"
#include "importers/onnx/model/schemas.h"

namespace smalti::internal::importers {

using Slots = std::vector<SlotId>;

/// What a graph or a function's body can see.
struct Frame {
  std::shared_ptr<const Opsets> opsets;
  /// The caller's, for references from within a function.
  std::shared_ptr<const Attributes> attributes;
  int depth = 0;
  /// The graph round a subgraph.
  const Frame* parent = nullptr;
  /// Null in a function.
  const onnx::GraphProto* graph = nullptr;
  const NodeList* nodes = nullptr;
  std::unordered_map<std::string, SlotId> names;
};

/// One use of a standard operator.
struct Call {
  const onnx::NodeProto& node;
  const Frame& frame;
  Callee callee;
  Attributes attributes;
  Slots inputs;

  /// With the call's inputs, name and attributes.
  Instruction instruction(Opcode opcode) const;
  /// noSlot past the end.
  SlotId operator[](int position) const {
    return position < std::ssize(inputs) ? inputs[position] : noSlot;
  }
};

class ScriptWriter {
 public:
  using Build = decltype(Instruction::build);

  ScriptWriter(const Model& model, Script& script) : model_(model), script_(script) {}

  void writeModel();
  /// Whether what it has read so far has strings, sequences, optionals or loops, or narrows a
  /// tensor.
  bool isBeyondGraphs() const { return isBeyondGraphs_; }

 private:
  // script_writer.cpp
  SlotId newSlot(bool isText = false);
  bool isText(SlotId slot) const { return slot != noSlot && isText_[slot]; }
  int here() const { return static_cast<int>(script_.instructions.size()); }
  /// Returns its position.
  int append(Instruction instruction);
  /// The same with new slots for outputs, which are strings or not; or as constants, if they are.
  Slots emit(Instruction instruction, const std::vector<bool>& areText);
  SlotId constant(const Tensor& tensor);
  SlotId constant(const onnx::TensorProto& tensor);
  SlotId constant(const Integers& shape,
                  const google::protobuf::RepeatedPtrField<std::string>& texts);
  SlotId scalar(ElementType type, int64_t value);
  void addInitializers(Frame& frame);
  void writeNode(const onnx::NodeProto& node, Frame& frame);
  Slots writeFunction(const Call& call);
  Slots writeSubgraph(const Call& call, const std::string& attribute, const Slots& inputs);
  Slots writeOperator(const Call& call);
  std::vector<bool> textOutputs(const Call& call) const;
  Slots writeCast(const Call& call);
  Slots writeCompaction(const Call& call);
  Slots writeHostStep(const Call& call, Opcode opcode);

  // control_flow.cpp
  /// What differs between Loop, Scan and SequenceMap.
  struct Repetition {
    SlotId limit;
    /// noSlot, unless the body gives a condition before its other results.
    SlotId condition = noSlot;
    Slots initial;
    /// For each result that is collected into a sequence, whether the last trip's comes first.
    std::vector<bool> reversed;
    /// From the counter, the condition and what is carried, to what is carried and collected.
    std::function<Slots(SlotId counter, SlotId condition, const Slots& carried)> body;
  };
  Slots writeRepetition(const Call& call, const Repetition& repetition);
  /// `empty` is the result for no trips, or noSlot.
  SlotId stack(const Call& call, SlotId sequence, int64_t axis, SlotId empty);
  /// `declared` is the body's account of the tensors; `output` the node's output that this makes.
  SlotId stack(const Call& call, SlotId sequence, int64_t axis,
               const onnx::ValueInfoProto& declared, int output);
  SlotId commonExtent(const Call& call, const Slots& tensors, const Integers& axes);
  SlotId sliceAt(const Call& call, SlotId tensor, int64_t axis, SlotId counter, bool backwards);
  Slots scanOnce(const Call& call, const Slots& inputs);
  Slots scanPrefix(const Call& call, Slots inputs, SlotId length);
  Slots writeIf(const Call& call);
  SlotId asDeclared(const Call& call, SlotId single, const onnx::ValueInfoProto& declared);
  Slots writeLoop(const Call& call);
  Slots writeScan(const Call& call);
  Slots writeSequenceMap(const Call& call);
  Slots writeLinearAttention(const Call& call);

  const Model& model_;
  Script& script_;
  /// By slot: whether it holds strings, and the longest chain of constants that leads to it.
  std::vector<bool> isText_;
  std::vector<int> constantDepth_;
  SlotId generator_ = noSlot;
  bool isBeyondGraphs_ = false;
  int nodes_ = 0;
};

const onnx::GraphProto& subgraphOf(const Call& call, const std::string& attribute);

}  // namespace smalti::internal::importers
