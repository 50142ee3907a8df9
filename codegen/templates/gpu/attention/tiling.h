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
  /// Heads are padded to a multiple of this.
  int64_t unit = 16;

  int64_t padded(const Expr& position) const { return roundUp(lengthOf(position), unit); }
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

/// Among how many tasks the keys of a tile of queries are divided.
int64_t sharesOf(const Problem& problem);

/// Whether the Attention has KeyRanges, and enough keys at these sizes to use them.
bool skipsKeys(const Problem& problem);
/// Whether they then differ between the queries of a head.
bool hasUnevenTasks(const Problem& problem);

/// Those that the target can run.
std::vector<Rated<AttentionTiling>> attentionTilingsOf(const Problem& problem);

}  // namespace smalti::internal::codegen
