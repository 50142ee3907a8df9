#pragma once

// Some of ONNX Runtime's attention operators manage the memory of their KV cache: PagedAttention
// keeps it in blocks, and GroupQueryAttention with sliding_window_cache drops the oldest positions.
// Neither changes what attention computes. So for a caller that keeps the cache in its own way,
// each can take the whole past of one sequence instead, as in an ordinary export:
//
//   PagedAttention(q, k, v, keys [blocks,16,heads,depth], values, lengths, pasts, table, ...)
//   PagedAttention(q, k, v, keys [1,heads,past,depth],    values, "",      "",    "",    ...)

#include <onnx/onnx_pb.h>

namespace smalti::internal::importers {

/// The attribute that marks the second form of PagedAttention, which is the only one imported.
constexpr const char* plainCacheMark = "__plain_cache";

bool managesItsCache(const onnx::NodeProto& node);

/// Rewrites such nodes and their caches' ports, and removes the inputs that place tokens in blocks.
/// An Unsupported error if anything else in the graph depends on those.
void makeCachesPlain(onnx::GraphProto& graph);

}  // namespace smalti::internal::importers
