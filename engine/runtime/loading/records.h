#pragma once

// What a store holds of a model, beside code and weights. With these a model runs without its ONNX:
//
//   ModelRecord     under the model's key: its ports, its script and its general segment
//   SegmentRecords  under that key and a place in the script: the segments that start there
//   Bucket          under a segment's digest and the limits: launch geometry, and the names of its
//                   code, its weights and its Fusion

#include "engine/runtime/code/segment.h"
#include "engine/runtime/loading/buckets.h"
#include "engine/runtime/state/pin_decode.h"

namespace smalti::internal::engine {

/// What a model means to do with one of its graphs.
struct GraphUse {
  // As GraphTraits has them.
  std::vector<Renewal> renewals;
  bool lengthens = false;
  /// If it lengthens, the symbols that stay as they are meanwhile, such as the batch. They have
  /// their usual buckets.
  Exprs steady;
  /// Whether its outputs are states that it changes in place. They are no memory of the run's, and
  /// the tuner, which runs kernels on a run's own buffers, must leave them alone.
  bool storesInPlace = false;
  /// Whether to load every bucket at once, if each symbol has an upper bound.
  bool compilesAhead = false;
  /// Whether no other graph is likely to want its weights.
  bool isAlone = false;
  /// Whether its sizes differ in most runs. Each bucket then has one schedule, for its limits.
  bool plansPerBucket = false;
  int64_t doublesFrom = usualDoubling;  ///< Of the buckets' limits
};

struct GraphRecord {
  Declarations inputs;
  Declarations outputs;
  std::vector<Requirement> requirements;
  GraphUse use;
  /// Its kernels' counts that depend on the symbols, which say how loose a bucket may be.
  Exprs elements, operations, localBytes;
};

struct SegmentRecord {
  Segment segment;  ///< Without its graph
  /// What pinDecode pinned for it. It serves no run for which that would pin something else.
  ShapeLimits pins;
  /// For a model that is one graph, the limits with which it was traced.
  ShapeLimits traced;
  std::optional<GraphRecord> graph;
  std::optional<GraphRecord> placer;
};

struct ModelRecord {
  // As ModelOutline has them.
  Declarations inputs;
  Declarations outputs;
  StateBindings states;
  /// Encoded; or empty, for a model that is one graph.
  std::string script;
  std::vector<SlotId> inputsByValue;
  ShapeLimits limits;  ///< The caller's
  bool hasKvCaches = false;
  /// The segment for most inputs, if it could be made without any.
  std::optional<SegmentRecord> general;
  /// Whether there can be no other.
  bool isClosed = false;
};

}  // namespace smalti::internal::engine
