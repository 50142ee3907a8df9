#pragma once

// Moving the bytes of a model's tensors.

#include <onnx/onnx_pb.h>

#include <functional>

#include "importers/onnx/model/tensor_reader.h"

namespace smalti::internal::importers {

/// Initializers and attributes, in subgraphs and functions too.
void forEachTensor(onnx::ModelProto& model, const std::function<void(onnx::TensorProto&)>& visit);

FileBytes fileOf(std::string bytes);

/// Drops the tensor's own bytes, and makes it the whole of an external file.
void referTo(const std::string& location, onnx::TensorProto& tensor);

/// `files`, and the large initializers, which become external data that can be freed one by one.
ModelFiles detachWeights(onnx::ModelProto& proto, ModelFiles files);
ModelFiles splitIntoFiles(onnx::ModelProto proto, const TensorReader& reader);

}  // namespace smalti::internal::importers
