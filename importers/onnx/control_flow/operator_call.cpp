#include "importers/onnx/control_flow/operator_call.h"

#include <fmt/ranges.h>
#include <onnx/defs/schema.h>

#include "importers/onnx/control_flow/tracer.h"

namespace smalti::internal::importers {
namespace {

/// Nothing for a graph, or for a kind that no rule reads.
std::optional<Attribute> valueOf(const onnx::AttributeProto& attribute, const Model& model) {
  using Proto = onnx::AttributeProto;
  switch (attribute.type()) {
    case Proto::INT: return attribute.i();
    case Proto::FLOAT: return double{attribute.f()};
    case Proto::STRING: return attribute.s();
    case Proto::INTS: return Integers(attribute.ints().begin(), attribute.ints().end());
    case Proto::FLOATS: return Reals(attribute.floats().begin(), attribute.floats().end());
    case Proto::STRINGS: return Texts(attribute.strings().begin(), attribute.strings().end());
    case Proto::TENSOR: return model.tensors.read(attribute.t(), model.proto);
    case Proto::SPARSE_TENSOR: return model.tensors.read(attribute.sparse_tensor());
    default: return std::nullopt;
  }
}

/// Adds a body's instructions to the graph. It may advance the generator among `captured`.
Arrays applyBody(const OperatorCall& call, const std::string& name, GraphBuilder& builder,
                 const Arrays& inputs, Arrays& captured) {
  const Body& body = call.bodies.at(name);
  if (body.inputs.size() != inputs.size())
    invalidInput("{} has {} inputs, and is given {}", name, body.inputs.size(), inputs.size());
  Tracer tracer(call.script, body.code, builder);
  for (size_t k = 0; k < inputs.size(); ++k) tracer.set(body.inputs[k], inputs[k]);
  for (size_t k = 0; k < captured.size(); ++k) tracer.set(call.captures[k], captured[k]);
  while (tracer.step()) {
  }
  tracer.checkEnded();
  Arrays outputs;
  for (const SlotId slot : body.outputs) outputs.push_back(tracer.arrayOf(slot));
  if (call.draws) captured.back() = tracer.arrayOf(call.captures.back());
  builder.setOrigin(describe(call.node));
  return outputs;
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

/// An Unsupported error if the rule that was given `use` left out an optional input, or one of
/// `attributes` that is not at its default.
void checkAllRead(const onnx::OpSchema& schema, const Attributes& attributes, const Node& use) {
  for (const auto& [name, attribute] : attributes) {
    if (isUnread(name, use) && !isDefault(schema, name, *attribute))
      unsupported("attribute {} is not supported", name);
  }
  for (int k = 0; k < std::ssize(use.inputs) && k < std::ssize(schema.inputs()); ++k) {
    if (schema.inputs()[k].GetOption() == onnx::OpSchema::Optional && isUnread(k, use))
      unsupported("input {} is not supported", schema.inputs()[k].GetName());
  }
}

/// The same for a user's operator. It has no schema, so what it does not read is invalid.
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

/// Marks the outputs that the type rules put in a SmallFormat.
Arrays withFormats(Arrays outputs, const onnx::OpSchema& schema, const Attributes& attributes,
                   const Arrays& inputs) {
  const SmallFormat* chosen = nullptr;
  for (const auto& [name, attribute] : attributes) {
    if (name == "to" || name == "output_dtype") chosen = formatOf(attribute->i());
    if (attribute->has_t()) chosen = formatOf(attribute->t().data_type());
  }
  for (size_t out = 0; out < outputs.size(); ++out) {
    const std::string& constraint = formalAt(schema.outputs(), out).GetTypeStr();
    const SmallFormat* format = chosen;
    for (size_t in = 0; in < inputs.size(); ++in) {
      if (inputs[in] && formalAt(schema.inputs(), in).GetTypeStr() == constraint)
        format = inputs[in].format;
    }
    outputs[out].format = format && format->carrier() == outputs[out].type ? format : nullptr;
  }
  return outputs;
}

}  // namespace

void checkSignature(const onnx::OpSchema& schema, const onnx::NodeProto& node,
                    const std::function<bool(int input)>& isGiven) {
  try {
    // GroupNormalization-18 was deprecated only after models had been saved with it.
    const bool wasValid = schema.Deprecated() && schema.Name() == "GroupNormalization";
    (wasValid ? *onnx::OpSchemaRegistry::Schema(schema.Name()) : schema).Verify(node);
  } catch (const std::exception& error) {
    invalidInput("{}", error.what());
  }
  for (int k = 0; k < node.input_size(); ++k) {
    const auto& formal = formalAt(schema.inputs(), k);
    if (!isGiven(k) && formal.GetOption() != onnx::OpSchema::Optional)
      invalidInput("input {} is missing", formal.GetName());
  }
}

void checkCall(const onnx::OpSchema& schema, const onnx::NodeProto& node, const Arrays& inputs) {
  checkSignature(schema, node, [&](int k) { return bool(inputs[k]); });
  std::map<std::string_view, int> firstWithConstraint;
  for (int k = 0; k < inputs.size(); ++k) {
    if (!inputs[k]) continue;
    const auto& formal = formalAt(schema.inputs(), k);
    onnx::TypeProto type;
    type.mutable_tensor_type()->set_elem_type(codeOf(inputs[k].type, inputs[k].format));
    if (!formal.GetTypes().contains(onnx::Utils::DataTypeUtils::ToType(type)))
      invalidInput("input {} cannot be {}", formal.GetName(), typeName(inputs[k]));
    const int first = firstWithConstraint.emplace(formal.GetTypeStr(), k).first->second;
    if (typeName(inputs[first]) != typeName(inputs[k])) {
      invalidInput("inputs \"{}\" and \"{}\" need one type, but are {} and {}", node.input(first),
                   node.input(k), typeName(inputs[first]), typeName(inputs[k]));
    }
  }
}

Attributes attributesOf(const onnx::NodeProto& node, const Attributes& ofCaller) {
  Attributes attributes;
  for (const auto& attribute : node.attribute()) {
    if (attribute.ref_attr_name().empty()) {
      attributes[attribute.name()] = &attribute;
    } else if (ofCaller.contains(attribute.ref_attr_name())) {
      attributes[attribute.name()] = ofCaller.at(attribute.ref_attr_name());
    }
  }
  return attributes;
}

Arrays OperatorCall::operator()(GraphBuilder& builder, const Arrays& inputs) const {
  const auto own = inputs.begin() + node.input_size();
  Arrays captured(own, inputs.end());
  Array noGenerator;
  Node use{builder, version, {inputs.begin(), own}, {}, node.output_size()};
  use.generator = draws ? &captured.back() : &noGenerator;
  Attributes attributes = attributesOf(node, *ofCaller);
  const onnx::OpSchema& schema = *callee.schema;
  if (callee.custom == nullptr) {
    checkCall(schema, node, use.inputs);
    for (const auto& [name, attribute] : schema.attributes()) {
      if (attribute.default_value.has_type()) attributes.emplace(name, &attribute.default_value);
    }
    for (int k = 0; k < node.input_size(); ++k)
      use.inputNames.push_back(formalAt(schema.inputs(), k).GetName());
  }
  for (const auto& [name, attribute] : attributes) {
    if (auto value = valueOf(*attribute, model)) use.attributes.emplace(name, std::move(*value));
  }
  for (const auto& [name, body] : bodies) {
    use.attributes[name] = [&, &name = name](const Arrays& given) {
      return applyBody(*this, name, builder, given, captured);
    };
  }

  Arrays outputs = callee.custom != nullptr ? (*callee.custom)(use) : applyRow(*callee.row, use);
  if (callee.custom != nullptr) {
    checkAllRead(attributes, use);
  } else {
    checkAllRead(schema, attributes, use);
    outputs = withFormats(std::move(outputs), schema, attributes, use.inputs);
  }
  outputs.resize(node.output_size());
  for (int k = 0; k < node.output_size(); ++k) {
    if (!outputs[k] && !node.output(k).empty())
      unsupported("its output \"{}\" cannot be computed", node.output(k));
  }
  if (draws) outputs.push_back(captured.back());
  return outputs;
}

}  // namespace smalti::internal::importers
