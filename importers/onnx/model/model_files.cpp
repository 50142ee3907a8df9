#include "importers/onnx/model/model_files.h"

namespace smalti::internal::importers {
namespace {

using Proto = onnx::TensorProto;

struct Walker {
  const std::function<void(Proto&)>& visitTensor;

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

/// External data may be longer than its tensor, so one with too many bytes stays to be refused.
bool isLargeAndWhole(const Proto& tensor) {
  constexpr size_t leastDetached = 64 << 10;
  static const std::map<int, double> widths{{Proto::FLOAT, 4},
                                            {Proto::FLOAT16, 2},
                                            {Proto::BFLOAT16, 2},
                                            {Proto::INT8, 1},
                                            {Proto::UINT8, 1}};
  double bytes = widths.contains(tensor.data_type()) ? widths.at(tensor.data_type()) : 0;
  for (const int64_t size : tensor.dims()) bytes *= size;
  return tensor.data_location() != Proto::EXTERNAL && bytes >= leastDetached &&
         bytes == tensor.raw_data().size();
}

}  // namespace

void forEachTensor(onnx::ModelProto& model, const std::function<void(Proto&)>& visit) {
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

void referTo(const std::string& location, Proto& tensor) {
  tensor.clear_raw_data();
  tensor.clear_external_data();
  tensor.set_data_location(Proto::EXTERNAL);
  onnx::StringStringEntryProto& entry = *tensor.add_external_data();
  entry.set_key("location");
  entry.set_value(location);
}

ModelFiles detachWeights(onnx::ModelProto& proto, ModelFiles files) {
  if (!proto.has_graph()) return files;
  for (Proto& tensor : *proto.mutable_graph()->mutable_initializer()) {
    if (!isLargeAndWhole(tensor)) continue;
    const std::string location = '\0' + std::to_string(files.size());  // Which no file can have
    files[location] = fileOf(std::move(*tensor.mutable_raw_data()));
    referTo(location, tensor);
  }
  return files;
}

ModelFiles splitIntoFiles(onnx::ModelProto proto, const TensorReader& reader) {
  ModelFiles files;
  forEachTensor(proto, [&](Proto& tensor) {
    constexpr size_t leastMoved = 4096;
    const bool external = tensor.data_location() == Proto::EXTERNAL;
    if (!external && tensor.raw_data().size() < leastMoved) return;
    const std::string location = std::to_string(files.size());
    files[location] =
        external ? reader.externalData(tensor) : fileOf(std::move(*tensor.mutable_raw_data()));
    referTo(location, tensor);
  });
  files[""] = fileOf(proto.SerializeAsString());
  return files;
}

}  // namespace smalti::internal::importers
