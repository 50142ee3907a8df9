#include "importers/onnx_writer/layers.h"

#include <onnx/defs/attr_proto_util.h>

#include <cmath>
#include <limits>

#include "importers/onnx_writer/switches.h"

namespace smalti::internal::importers {
namespace {

bool startsLayer(const onnx::NodeProto& node) {
  const std::string& kind = node.op_type();
  return (kind == "MatMul" || kind == "Gemm" || kind == "Conv" || kind == "ConvTranspose") &&
         node.domain().empty() && node.input_size() >= 2 && node.output_size() == 1;
}

void addWithSubgraphs(const onnx::NodeProto& node, std::set<std::string>& nodes) {
  nodes.insert(describe(node));
  for (const auto& attribute : node.attribute()) {
    for (const auto& inner : attribute.g().node()) addWithSubgraphs(inner, nodes);
  }
}

/// By Veltkamp's splitting, since the engine may skip a Cast to 16 bits and back. `splitter` is one
/// more than two to the power of the bits that go.
std::string addRounding(ModelEditor& editor, const std::string& x, const std::string& splitter) {
  const std::string real = editor.addNode(
      x + "_real", "Cast", {x}, {onnx::MakeAttribute("to", int64_t{onnx::TensorProto::FLOAT})});
  const std::string large = editor.addNode(x + "_large", "Mul", {real, splitter});
  const std::string excess = editor.addNode(x + "_excess", "Sub", {large, real});
  const std::string rounded = editor.addNode(x + "_rounded", "Sub", {large, excess});
  return editor.addNode(x + "_operand", "CastLike", {rounded, x});
}

}  // namespace

SwitchedModel withRoundedOperands(const OnnxModel& model, int digits) {
  ModelEditor editor(model);
  editor.raiseOpset(15);  // The first with CastLike
  const auto nodes = std::move(*editor.graph().mutable_node());
  editor.graph().clear_node();
  Tensor factor(ElementType::Float32, {});
  factor.set(0, std::exp2(std::numeric_limits<float>::digits - digits) + 1);
  const std::string splitter = editor.addConstant("splitter", factor);
  Switches switches(editor);
  for (const onnx::NodeProto& node : nodes) {
    if (!startsLayer(node)) {
      *editor.graph().add_node() = node;
      continue;
    }
    onnx::NodeProto rounded = node;
    for (const int k : {0, 1}) rounded.set_input(k, addRounding(editor, node.input(k), splitter));
    switches.addBoth(node, rounded, switches.inputFor(node));
  }
  return switches.finish();
}

std::vector<Layer> layersOf(const OnnxModel& model) {
  const ModelEditor editor(model);
  std::vector<Layer> layers(1);
  std::map<std::string, size_t> byNode, byValue;
  for (const onnx::NodeProto& node : editor.graph().node()) {
    size_t layer = 0;
    if (startsLayer(node)) {
      layer = byNode.try_emplace(describe(node), byNode.size()).first->second;
      layers.resize(byNode.size());
      layers[layer].node = describe(node);
    } else {
      for (const std::string& input : node.input()) layer = std::max(layer, byValue[input]);
    }
    addWithSubgraphs(node, layers[layer].members);
    for (const std::string& output : node.output()) {
      if (!output.empty()) byValue[output] = layer;
    }
  }
  layers.resize(byNode.size());
  return layers;
}

}  // namespace smalti::internal::importers
