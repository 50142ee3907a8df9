#pragma once

// What ONNX's schemas say about one call of an operator.

#include "importers/model.h"

namespace smalti::importers {

using Attributes = std::map<std::string, const onnx::AttributeProto*>;

/// An InvalidInput error unless the attributes and the number and types of the inputs are allowed.
void checkCall(const onnx::OpSchema& schema, const onnx::NodeProto& node, const Arrays& inputs);

/// Marks the outputs that the type rules put in a SmallFormat.
Arrays withFormats(Arrays outputs, const onnx::OpSchema& schema, const Attributes& attributes,
                   const Arrays& inputs);

void addDefaults(const onnx::OpSchema& schema, Attributes& attributes);

/// The function that defines the operator for this call.
onnx::FunctionProto definitionOf(const onnx::OpSchema& schema, const onnx::NodeProto& node,
                                 const Attributes& attributes, const Arrays& inputs);

/// The opset in which the operator last changed.
int versionOf(const onnx::OpSchema& schema);

}  // namespace smalti::importers
