#pragma once

#include "codegen/templates/gpu/common/operand.h"
#include "codegen/templates/gpu/common/ranking.h"

namespace smalti::internal::codegen {

struct AttentionTiling {
  int64_t queries;
  int64_t keys;
  int warps;
  int stages = 1;  ///< Of keys and values; zero if split products load them without TMA
  bool persistent = false;
  /// More than one only if a task has a single tile of keys; each then has its own stages.
  int consumers = 1;
  /// In shared memory, heads are padded to a multiple of this.
  int64_t unit = 16;
  bool tensorFloatGroups = false;  ///< As in BlockConfig
  Split split = Split::None;
  int residents = 1;  ///< As in BlockConfig

  int64_t padded(const Expr& position) const { return roundUp(lengthOf(position), unit); }
  /// How much of that the Dots take. Only warpgroups have a larger unit.
  static int64_t multipliedDepth(const Attention& it) { return roundUp(lengthOf(it.depth), 16); }
  int64_t multipliedFeatures(const Attention& it) const {
    return roundUp(lengthOf(it.feature), unit > 16 ? 8 : 16);
  }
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
std::vector<Rated<AttentionTiling>> attentionTilingsOf(const Problem& problem, Split split);

}  // namespace smalti::internal::codegen
