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

}  // namespace smalti::internal::importers
