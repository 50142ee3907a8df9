#pragma once

// What ONNX's schemas say about one call of an operator.

#include "importers/onnx/model/model.h"

namespace smalti::internal::importers {

using Attributes = std::map<std::string, const onnx::AttributeProto*>;

/// An InvalidInput error unless the attributes and the number and types of the inputs are allowed.
void checkCall(const onnx::OpSchema& schema, const onnx::NodeProto& node, const Arrays& inputs);

/// Marks the outputs that the type rules put in a SmallFormat.
Arrays withFormats(Arrays outputs, const onnx::OpSchema& schema, const Attributes& attributes,
                   const Arrays& inputs);

void addDefaults(const onnx::OpSchema& schema, Attributes& attributes);

/// An Unsupported error if the rule that was given `use` left out an optional input, or one of
/// `attributes` that is not at its default.
void checkAllRead(const onnx::OpSchema& schema, const Attributes& attributes, const Node& use);
/// The same for a user's operator. It has no schema, so what it does not read is invalid.
void checkAllRead(const Attributes& attributes, const Node& use);

/// The opset in which the operator last changed.
int versionOf(const onnx::OpSchema& schema);

// graph_import.cpp

using NodeList = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

/// For a name that is read and not yet defined: an InvalidInput error if one of `nodes`, which may
/// be null, is still to produce it.
void checkNotProducedLater(const std::string& name, const NodeList* nodes);

/// A node's attributes, with its references to those of a function's caller resolved.
Attributes attributesOf(const onnx::NodeProto& node, const Attributes& ofCaller);

/// Adds one node to a graph, and gives an array for each output that has a name. An input beyond
/// those of the node is the random generator, whose next state then follows the outputs.
Arrays importCall(const Model& model, GraphBuilder& builder, const onnx::NodeProto& node,
                  const Opsets& opsets, const Attributes& ofCaller, const Arrays& inputs);
Array importInitializer(const Model& model, GraphBuilder& builder, const onnx::TensorProto& tensor);

}  // namespace smalti::internal::importers
