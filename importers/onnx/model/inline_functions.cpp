// ONNX's inliner renames nodes, but keeps their order. So each named node is put between two
// brackets, and whatever then lies between brackets came from it.

#include "importers/onnx/model/inline_functions.h"

#include <onnx/inliner/inliner.h>

#include <utility>

#include "importers/onnx/model/model.h"
#include "importers/onnx/model/model_files.h"

namespace smalti::internal::importers {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

constexpr const char *opening = "(", *closing = ")";

void addBrackets(Nodes& nodes, const std::set<std::string>& named) {
  for (onnx::NodeProto& node : std::exchange(nodes, {})) {
    for (auto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) addBrackets(*attribute.mutable_g()->mutable_node(), named);
    }
    const bool isNamed = named.contains(describe(node));
    if (isNamed) nodes.Add()->set_op_type(opening);
    nodes.Add(std::move(node));
    if (isNamed) nodes.Add()->set_op_type(closing);
  }
}

/// Adds to `named` the nodes that were within any.
void removeBrackets(Nodes& nodes, std::set<std::string>& named, int depth = 0) {
  for (onnx::NodeProto& node : std::exchange(nodes, {})) {
    if (node.op_type() == opening || node.op_type() == closing) {
      depth += node.op_type() == opening ? 1 : -1;
      continue;
    }
    for (auto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) removeBrackets(*attribute.mutable_g()->mutable_node(), named, depth);
    }
    if (depth > 0) named.insert(describe(node));
    nodes.Add(std::move(node));
  }
}

}  // namespace

InlinedModel inlineFunctions(const OnnxModel& model, const std::vector<std::string>& patterns) {
  const std::set<std::string> named = model.nodesNamed(patterns);
  ModelFiles files = model.toFiles();
  FileBytes& file = files.at("");
  onnx::ModelProto proto;
  SMALTI_CHECK(proto.ParseFromArray(file.data.get(), static_cast<int>(file.size)));
  if (proto.functions_size() == 0) return {model, named};

  addBrackets(*proto.mutable_graph()->mutable_node(), named);
  for (auto& function : *proto.mutable_functions()) addBrackets(*function.mutable_node(), named);
  try {
    onnx::inliner::InlineLocalFunctions(proto);
  } catch (const std::exception& error) {
    unsupported("its functions could not be inlined: {}", error.what());
  }
  std::set<std::string> found;
  removeBrackets(*proto.mutable_graph()->mutable_node(), found);
  // The inliner leaves those of another opset than the model's.
  for (auto& function : *proto.mutable_functions()) removeBrackets(*function.mutable_node(), found);
  file = fileOf(proto.SerializeAsString());
  return {OnnxModel::fromFiles(files, ""), found};
}

}  // namespace smalti::internal::importers
