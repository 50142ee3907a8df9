#pragma once

// One call of an operator: what its schema allows, and what its rule makes of it.

#include "importers/onnx/model/model.h"

namespace smalti::internal::importers {

using Attributes = std::map<std::string, const onnx::AttributeProto*>;

/// A subgraph that an operator's rule applies, such as FlexAttention's score_mod.
struct Body {
  std::vector<Instruction> code;
  std::vector<SlotId> inputs;
  std::vector<SlotId> outputs;
};

/// Instruction::build for a node that has a rule: a row of the table, or a user's.
struct OperatorCall {
  const Model& model;
  const Script& script;
  const onnx::NodeProto& node;
  Callee callee;
  /// The opset in which the operator last changed; for a user's, that of its domain.
  int version;
  /// Of the function that the node is in.
  std::shared_ptr<const Attributes> ofCaller;
  std::map<std::string, Body> bodies;
  /// The instruction's inputs after the node's own: what the bodies read from outside, and last any
  /// random generator, whose next state then follows the outputs.
  std::vector<SlotId> captures;
  bool draws = false;

  Arrays operator()(GraphBuilder& builder, const Arrays& inputs) const;
};

/// A node's attributes, with its references to those of a function's caller resolved.
Attributes attributesOf(const onnx::NodeProto& node, const Attributes& ofCaller);

/// The schema's input or output at `position`. The last one may be variadic.
template <class Formal>
const Formal& formalAt(const std::vector<Formal>& formals, size_t position) {
  if (formals.empty()) invalidInput("it has too many inputs or outputs");
  return formals[std::min(position, formals.size() - 1)];
}

/// An InvalidInput error unless the attributes and the number of inputs and outputs are allowed.
void checkSignature(const onnx::OpSchema& schema, const onnx::NodeProto& node,
                    const std::function<bool(int input)>& isGiven);
/// The same, and the types of the inputs too.
void checkCall(const onnx::OpSchema& schema, const onnx::NodeProto& node, const Arrays& inputs);

}  // namespace smalti::internal::importers
