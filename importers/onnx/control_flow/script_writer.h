#pragma once

// The one walk over a model's nodes. It writes a Script: functions are expanded, and subgraphs
// become jumps.

#include "importers/onnx/control_flow/operator_call.h"

namespace smalti::internal::importers {

using Slots = std::vector<SlotId>;
using NodeList = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

/// What a graph or a function's body can see.
struct Frame {
  const Opsets& opsets;
  /// The caller's, for references from within a function.
  std::shared_ptr<const Attributes> attributes;
  int depth = 0;
  /// As Instruction has it.
  std::string within;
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
  /// The start of a message about a node in its function or subgraphs.
  std::string context() const;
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

 private:
  // script_writer.cpp
  SlotId newSlot(bool isText = false);
  bool isText(SlotId slot) const { return slot != noSlot && isText_[slot]; }
  int here() const { return static_cast<int>(script_.instructions.size()); }
  /// Returns its position.
  int append(Instruction instruction);
  /// The same with new slots for outputs, which are strings or not.
  Slots emit(Instruction instruction, const std::vector<bool>& areText);
  SlotId constant(Build build);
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
  Slots writeByRule(const Call& call);
  void writeBodies(const Call& call, OperatorCall& use, Slots& known);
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
  Slots writeBranch(const Call& call, const std::string& attribute);
  SlotId asDeclared(const Call& call, SlotId single, const onnx::ValueInfoProto& declared);
  Slots writeLoop(const Call& call);
  Slots writeScan(const Call& call);
  Slots writeSequenceMap(const Call& call);
  Slots writeLinearAttention(const Call& call);

  const Model& model_;
  Script& script_;
  std::vector<bool> isText_;  ///< By slot
  SlotId generator_ = noSlot;
  /// Whether it has met strings, sequences, optionals or loops, or narrowed a tensor.
  bool isBeyondGraphs_ = false;
  /// What is wrong with the first branch that could not be written.
  std::optional<Error> badBranch_;
  std::string within_;  ///< Of the node that is being written
  int nodes_ = 0;
};

const onnx::GraphProto& subgraphOf(const Call& call, const std::string& attribute);

// analyse_script.cpp
/// For each slot, whether building `code` into a graph needs its elements.
std::vector<bool> slotsNeededByValue(const Script& script, std::span<const Instruction> code);
/// Finishes a script that has just been written for a model with these inputs. `isBeyondGraphs` if
/// the writer has met something that no graph can hold.
void analyseScript(Script& script, const Declarations& inputs, bool isBeyondGraphs);

}  // namespace smalti::internal::importers
