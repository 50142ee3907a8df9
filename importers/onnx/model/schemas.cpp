#include "importers/onnx/model/schemas.h"

#include <fmt/ranges.h>
#include <onnx/defs/schema.h>

#include <algorithm>

namespace smalti::internal::importers {
namespace {

onnx::TypeProto typeOf(const Array& array) {
  onnx::TypeProto type;
  if (array) type.mutable_tensor_type()->set_elem_type(codeOf(array.type, array.format));
  return type;
}

std::string_view typeName(const Array& array) {
  return array.format ? array.format->name : nameOf(array.type);
}

bool isUnread(const std::string& attribute, const Node& use) {
  return !use.attributesRead.contains(attribute) && !isToolsNote(attribute);
}

bool isUnread(int input, const Node& use) {
  return use.inputs[input] && !use.inputsRead.contains(input);
}

bool isDefault(const onnx::OpSchema& schema, const std::string& name,
               const onnx::AttributeProto& given) {
  const auto found = schema.attributes().find(name);
  if (found == schema.attributes().end()) return false;
  const onnx::AttributeProto& usual = found->second.default_value;
  return usual.has_type() && given.type() == usual.type() && given.i() == usual.i() &&
         given.f() == usual.f() && given.s() == usual.s() &&
         std::ranges::equal(given.ints(), usual.ints()) &&
         std::ranges::equal(given.floats(), usual.floats()) &&
         std::ranges::equal(given.strings(), usual.strings());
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

void checkAllRead(const onnx::OpSchema& schema, const Attributes& attributes, const Node& use) {
  for (const auto& [name, attribute] : attributes) {
    if (isUnread(name, use) && !isDefault(schema, name, *attribute))
      unsupported("attribute {} is not supported", name);
  }
  for (int k = 0; k < std::ssize(use.inputs) && k < std::ssize(schema.inputs()); ++k) {
    if (schema.inputs()[k].GetOption() == onnx::OpSchema::Optional && isUnread(k, use))
      unsupported("input {} is not supported", inputName(schema, k));
  }
}

void checkAllRead(const Attributes& attributes, const Node& use) {
  for (const auto& [name, attribute] : attributes) {
    if (!isUnread(name, use)) continue;
    invalidInput("attribute {} is unknown: the operator reads [{}]", name,
                 fmt::join(use.attributesRead, ", "));
  }
  // A first input may be there only to place the node in the graph.
  for (int k = 1; k < std::ssize(use.inputs); ++k) {
    if (isUnread(k, use)) invalidInput("input {} is given, but the operator never asks for it", k);
  }
}

int versionOf(const onnx::OpSchema& schema) { return schema.since_version(); }

}  // namespace smalti::internal::importers
