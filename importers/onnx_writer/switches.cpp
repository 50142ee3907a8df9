#include "importers/onnx_writer/switches.h"

namespace smalti::internal::importers {

std::string Switches::inputFor(const onnx::NodeProto& node) {
  const auto [entry, isNew] = inputs_.try_emplace(describe(node));
  if (isNew) {
    nodes_.push_back(entry->first);
    entry->second = editor_.addInput("switch", onnx::TensorProto::BOOL);
  }
  return entry->second;
}

void Switches::addBoth(const onnx::NodeProto& exact, const onnx::NodeProto& rounded,
                       const std::string& input) {
  const auto add = [&](const onnx::NodeProto& node, const char* ending) {
    return editor_.addNode(exact.output(0) + ending, node.op_type(),
                           {node.input().begin(), node.input().end()},
                           {node.attribute().begin(), node.attribute().end()});
  };
  editor_.addNode("choice", "Where", {input, add(rounded, "_on"), add(exact, "_off")});
  editor_.graph().mutable_node()->rbegin()->set_output(0, exact.output(0));
}

SwitchedModel Switches::finish() {
  editor_.prune();
  return {editor_.model(), nodes_};
}

}  // namespace smalti::internal::importers
