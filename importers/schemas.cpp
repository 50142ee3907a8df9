#include "importers/schemas.h"

#include <onnx/defs/schema.h>

#include <algorithm>

namespace smalti::importers {
namespace {

onnx::TypeProto typeOf(const Array& array) {
  onnx::TypeProto type;
  if (array) type.mutable_tensor_type()->set_elem_type(codeOf(array.type, array.format));
  return type;
}

std::string_view typeName(const Array& array) {
  return array.format ? array.format->name : nameOf(array.type);
}

}  // namespace

void checkCall(const onnx::OpSchema& schema, const onnx::NodeProto& node, const Arrays& inputs) {
  try {
    // GroupNormalization-18 was deprecated only after models had been saved with it.
    const bool wasValid = schema.Deprecated() && schema.Name() == "GroupNormalization";
    (wasValid ? *onnx::OpSchemaRegistry::Schema(schema.Name()) : schema).Verify(node);
  } catch (const std::exception& error) {
    invalidInput("{}", error.what());
  }
  std::map<std::string_view, int> firstWithConstraint;
  for (int k = 0; k < inputs.size(); ++k) {
    const auto& formal = schema.inputs()[std::min<size_t>(k, schema.inputs().size() - 1)];
    if (!inputs[k] && formal.GetOption() != onnx::OpSchema::Optional)
      invalidInput("input {} is missing", formal.GetName());
    if (!inputs[k]) continue;
    if (!formal.GetTypes().contains(onnx::Utils::DataTypeUtils::ToType(typeOf(inputs[k])))) {
      invalidInput("input {} cannot be {}", formal.GetName(), typeName(inputs[k]));
    }
    const int first = firstWithConstraint.emplace(formal.GetTypeStr(), k).first->second;
    if (typeName(inputs[first]) != typeName(inputs[k])) {
      invalidInput("inputs \"{}\" and \"{}\" need one type, but are {} and {}", node.input(first),
                   node.input(k), typeName(inputs[first]), typeName(inputs[k]));
    }
  }
}

Arrays withFormats(Arrays outputs, const onnx::OpSchema& schema, const Attributes& attributes,
                   const Arrays& inputs) {
  const SmallFormat* chosen = nullptr;
  for (const auto& [name, attribute] : attributes) {
    if (name == "to" || name == "output_dtype") chosen = formatOf(attribute->i());
    if (attribute->has_t()) chosen = formatOf(attribute->t().data_type());
  }
  const auto constraint = [](const auto& formals, size_t k) -> const std::string& {
    return formals[std::min(k, formals.size() - 1)].GetTypeStr();
  };
  for (size_t out = 0; out < outputs.size(); ++out) {
    const SmallFormat* format = chosen;
    for (size_t in = 0; in < inputs.size(); ++in) {
      if (inputs[in] && constraint(schema.inputs(), in) == constraint(schema.outputs(), out))
        format = inputs[in].format;
    }
    outputs[out].format = format && format->carrier() == outputs[out].type ? format : nullptr;
  }
  return outputs;
}

void addDefaults(const onnx::OpSchema& schema, Attributes& attributes) {
  for (const auto& [name, attribute] : schema.attributes()) {
    if (attribute.default_value.has_type()) attributes.emplace(name, &attribute.default_value);
  }
}

onnx::FunctionProto definitionOf(const onnx::OpSchema& schema, const onnx::NodeProto& node,
                                 const Attributes& attributes, const Arrays& inputs) {
  // Each body states its opset, so the newest serves whatever the model's is.
  if (schema.HasFunction()) return *schema.GetFunction();
  if (!schema.HasContextDependentFunction())
    unsupported("version {} of the operator is not supported", schema.since_version());
  onnx::NodeProto call = node;
  call.clear_attribute();
  for (const auto& [name, attribute] : attributes) {
    *call.add_attribute() = *attribute;
    call.mutable_attribute()->rbegin()->set_name(name);
  }
  std::vector<onnx::TypeProto> types;
  for (const Array& input : inputs) {
    types.push_back(typeOf(input));
    if (!input) continue;
    auto& shape = *types.back().mutable_tensor_type()->mutable_shape();
    for (const Expr& size : input.shape) {
      auto& dimension = *shape.add_dim();
      if (size.integer()) dimension.set_dim_value(*size.integer());
    }
  }
  onnx::FunctionProto function;
  bool built = false;
  try {
    built = schema.BuildContextDependentFunction(
        onnx::FunctionBodyBuildContextImpl(call, types), function,
        schema.context_dependent_function_opset_versions().back());
  } catch (const std::exception& error) {
    invalidInput("{}", error.what());
  }
  if (!built) invalidInput("the operator is not defined for these attributes and inputs");
  return function;
}

int versionOf(const onnx::OpSchema& schema) { return schema.since_version(); }

}  // namespace smalti::importers
