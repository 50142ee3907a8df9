#include "importers/onnx/model/model.h"
#include "importers/onnx/model/proto_tensors.h"

namespace smalti::internal::importers {
namespace {

using Proto = onnx::TensorProto;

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

ModelFiles splitIntoFiles(const Model& model) {
  ModelFiles files;
  onnx::ModelProto copy = *model.proto;
  forEachTensor(copy, [&](Proto& tensor) {
    constexpr size_t leastMoved = 4096;
    const bool external = tensor.data_location() == Proto::EXTERNAL;
    if (!external && tensor.raw_data().size() < leastMoved) return;
    const std::string location = std::to_string(files.size());
    files[location] = external ? model.tensors.externalData(tensor)
                               : fileOf(std::move(*tensor.mutable_raw_data()));
    referTo(location, tensor);
  });
  files[""] = fileOf(copy.SerializeAsString());
  return files;
}

}  // namespace smalti::internal::importers
