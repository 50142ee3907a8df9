#include "importers/onnx/control_flow/operator_call.h"

#include "importers/onnx/control_flow/tracer.h"
#include "importers/onnx/operators/custom_operators.h"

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

}  // namespace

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
  const CustomRule* custom = findCustomOperator(node.domain(), node.op_type());
  if (custom == nullptr) {
    checkCall(*callee.schema, node, use.inputs);
    addDefaults(*callee.schema, attributes);
    for (int k = 0; k < node.input_size(); ++k)
      use.inputNames.push_back(inputName(*callee.schema, k));
  }
  for (const auto& [name, attribute] : attributes) {
    if (auto value = valueOf(*attribute, model)) use.attributes.emplace(name, std::move(*value));
  }
  for (const auto& [name, body] : bodies) {
    use.attributes[name] = [&, &name = name](const Arrays& given) {
      return applyBody(*this, name, builder, given, captured);
    };
  }

  Arrays outputs = custom != nullptr ? (*custom)(use) : applyRow(*callee.row, use);
  if (custom != nullptr) {
    checkAllRead(attributes, use);
  } else {
    checkAllRead(*callee.schema, attributes, use);
    outputs = withFormats(std::move(outputs), *callee.schema, attributes, {inputs.begin(), own});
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
