#pragma once

#include "codegen/templates/gpu/common/operand.h"
#include "codegen/templates/gpu/common/ranking.h"

namespace smalti::internal::codegen {

struct AttentionTiling {
  int64_t queries;
  int64_t keys;
  int warps;
  int stages = 1;
  bool persistent = false;
  /// More than one only if a task has a single tile of keys; each then has its own stages.
  int consumers = 1;
};

inline int queryStagesOf(const AttentionTiling& tiling) {
  return tiling.consumers > 1 ? tiling.stages : tiling.persistent ? 2 : 1;
}

struct AttentionOperands {
  explicit AttentionOperands(const Attention& anchor)
      : queries{anchor.queries, anchor.batch, {anchor.query}, {anchor.depth}},
        keys{anchor.keys, anchor.batch, {anchor.key}, {anchor.depth}},
        values{anchor.values, anchor.batch, {anchor.key}, {anchor.feature}} {}
  Operand queries, keys, values;
};

/// The width of a head in a tile.
inline int64_t paddedExtent(const Expr& position) { return roundUp(lengthOf(position), 16); }

/// Those that the target can run.
std::vector<Rated<AttentionTiling>> attentionTilingsOf(const Problem& problem);

}  // namespace smalti::internal::codegen
