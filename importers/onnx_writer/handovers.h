#pragma once

// Between two quantised convolutions, a kernel often has to store a tensor for a node that cannot
// be its epilogue. That node reads codes too, so that the floats never reach memory:
//
//   Conv -> Relu -> [codes] -> MaxPool -> [codes] -> Conv
//
// A Concat needs nothing: the kernels that compute its parts store their codes side by side.

#include "importers/onnx_writer/sites.h"

namespace smalti::internal::importers {

/// For pooling, Resize, residual connections and the gates of squeeze-and-excite.
std::vector<Handover> findHandovers(const onnx::GraphProto& graph, const Sites& sites);

/// The queries and then the keys of each attention, if quantised matmuls compute both. Keys that
/// join a KV cache are left out, since each run would round the whole cache again.
std::vector<Handover> findQueriesAndKeys(const onnx::GraphProto& graph, const Sites& sites);

}  // namespace smalti::internal::importers
