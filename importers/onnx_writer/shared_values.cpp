#include "importers/onnx_writer/shared_values.h"

#include <onnx/defs/attr_proto_util.h>

#include <utility>

#include "importers/onnx_writer/model_editor.h"

namespace smalti::internal::importers {
namespace {

constexpr int64_t float32 = onnx::TensorProto::FLOAT;

/// Those that the nodes compute, but for what may be a sequence, an optional or strings.
std::set<std::string> tensorsOf(const onnx::GraphProto& graph) {
  std::set<std::string> names;
  for (const onnx::NodeProto& node : graph.node()) {
    const auto mentions = [&](const char* word) {
      return node.op_type().find(word) != std::string::npos;
    };
    if (!mentions("Sequence") && !mentions("Optional") && !mentions("String")) {
      names.insert(node.output().begin(), node.output().end());
    } else if (node.input_size() > 0) {
      names.erase(node.input(0));
    }
  }
  for (const onnx::ValueInfoProto& output : graph.output()) {
    const Declaration declared = hasType(output) ? declarationOf(output, "output") : Declaration();
    if (!declared.isPlain()) names.erase(output.name());
  }
  return names;
}

/// Returns the new name of each value that is replaced, under which its node still gives it.
std::map<std::string, std::string> replaceValues(ModelEditor& editor,
                                                 const std::map<std::string, Tensor>& given) {
  constexpr int firstWithCastLike = 15;
  editor.raiseOpset(firstWithCastLike);
  std::map<std::string, std::string> inputs, renamed;
  for (const auto& [name, tensor] : given)
    inputs[name] = editor.addInput(name + "_given", float32, tensor.shape());
  for (const onnx::NodeProto& node : std::exchange(*editor.graph().mutable_node(), {})) {
    onnx::NodeProto& copy = *editor.graph().add_node() = node;
    copy.set_name(nodeName(node));  // By which it may be wide
    for (std::string& output : *copy.mutable_output()) {
      if (!given.contains(output)) continue;
      const std::string name = output;
      output = renamed[name] = editor.newName(name + "_own");
      editor.addNode(name, "CastLike", {inputs[name], output});
      editor.graph().mutable_node()->rbegin()->set_output(0, name);
    }
  }
  return renamed;
}

}  // namespace

std::vector<DataValue> dataValuesOf(const OnnxModel& original, const OnnxModel& changed) {
  const ModelEditor first(original), second(changed);
  const std::set<std::string> own = tensorsOf(first.graph()), others = tensorsOf(second.graph());
  std::vector<DataValue> values;
  std::map<std::string, size_t> positions;
  for (const onnx::ValueInfoProto& input : first.graph().input()) {
    positions[input.name()] = values.size();
    values.emplace_back();
  }
  for (const onnx::NodeProto& node : first.graph().node()) {
    std::vector<size_t> sources;
    forEachRead(node, [&](const std::string& name) {
      if (positions.contains(name)) sources.push_back(positions.at(name));
    });
    if (sources.empty() || node.op_type() == "Shape" || node.op_type() == "Size") continue;
    for (const std::string& name : node.output()) {
      if (name.empty()) continue;
      positions[name] = values.size();
      values.push_back(
          {name, describe(node), sources, own.contains(name) && others.contains(name)});
    }
  }
  if (std::ranges::none_of(values, &DataValue::isShared))
    unsupported("no value has the same name in both models");
  return values;
}

OnnxModel exposing(const OnnxModel& model, const std::vector<DataValue>& values,
                   const std::map<std::string, Tensor>& given) {
  ModelEditor editor(model);
  std::map<std::string, std::string> renamed;
  if (!given.empty()) renamed = replaceValues(editor, given);
  editor.graph().clear_output();
  for (const DataValue& value : values) {
    if (!value.isShared) continue;
    const std::string& own = renamed.contains(value.name) ? renamed.at(value.name) : value.name;
    const auto to = onnx::MakeAttribute("to", float32);
    editor.addOutput(editor.addNode(own + "_reals", "Cast", {own}, {to}), float32);
  }
  editor.prune();
  return editor.model();
}

}  // namespace smalti::internal::importers
