#include "importers/onnx/model/proto_tensors.h"

namespace smalti::internal::importers {
namespace {

struct Walker {
  const std::function<void(onnx::TensorProto&)>& visitTensor;

  void visit(onnx::SparseTensorProto& tensor) const {
    visitTensor(*tensor.mutable_values());
    visitTensor(*tensor.mutable_indices());
  }

  void visit(onnx::AttributeProto& attribute) const {
    if (attribute.has_t()) visitTensor(*attribute.mutable_t());
    if (attribute.has_sparse_tensor()) visit(*attribute.mutable_sparse_tensor());
    if (attribute.has_g()) visit(*attribute.mutable_g());
    for (auto& tensor : *attribute.mutable_tensors()) visitTensor(tensor);
    for (auto& graph : *attribute.mutable_graphs()) visit(graph);
  }

  void visit(onnx::NodeProto& node) const {
    for (auto& attribute : *node.mutable_attribute()) visit(attribute);
  }

  void visit(onnx::GraphProto& graph) const {
    for (auto& tensor : *graph.mutable_initializer()) visitTensor(tensor);
    for (auto& tensor : *graph.mutable_sparse_initializer()) visit(tensor);
    for (auto& node : *graph.mutable_node()) visit(node);
  }
};

}  // namespace

void forEachTensor(onnx::ModelProto& model, const std::function<void(onnx::TensorProto&)>& visit) {
  const Walker walker{visit};
  walker.visit(*model.mutable_graph());
  for (auto& function : *model.mutable_functions()) {
    for (auto& node : *function.mutable_node()) walker.visit(node);
    for (auto& attribute : *function.mutable_attribute_proto()) walker.visit(attribute);
  }
}

FileBytes fileOf(std::string bytes) {
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  return {{owner, reinterpret_cast<std::byte*>(owner->data())}, owner->size()};
}

void referTo(const std::string& location, onnx::TensorProto& tensor) {
  tensor.clear_raw_data();
  tensor.clear_external_data();
  tensor.set_data_location(onnx::TensorProto::EXTERNAL);
  onnx::StringStringEntryProto& entry = *tensor.add_external_data();
  entry.set_key("location");
  entry.set_value(location);
}

}  // namespace smalti::internal::importers
