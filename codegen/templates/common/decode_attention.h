#pragma once

// Attention for one query, as in a decode step. Its operands may be any expressions, so a cache
// is read where it lies, and the newest key and value where their matmul left them.

#include "codegen/templates/common/access.h"
#include "codegen/templates/common/online_softmax.h"
#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen {

inline bool isDecodeAttention(const Attention& attention) {
  return attention.query.extent().integer() == 1;
}

/// The most query heads that one task serves from one reading of the keys.
constexpr int64_t largestHeadGroup = 8;

/// The batch axes that tell tasks apart. A task takes the others whole: those that the keys and
/// values ignore, if they are few.
Exprs taskAxesOf(const Attention& attention);

/// The number of keys that come straight from a cache; any that follow are new.
Expr cachedKeysOf(const Attention& attention);

/// Some of the keys and values, as expressions over the axis `key`.
struct KeyRange {
  Expr keys, values;
  Expr key;
  Expr original;  ///< The anchor's axis, which the score uses
  Expr first, end;

  Point at(const Point& task, const Expr& position) const;
};

/// One share of the keys, for a group of heads. The new keys, which cost more to compute, go to the
/// last share.
struct DecodeAttentionTask {
  /// Declares the program's tasks. Each share of the cache is a multiple of `multiple` keys.
  DecodeAttentionTask(Builder& b, const Stage& stage, int64_t multiple);

  /// At positions in the group and the features.
  void storeOutputs(Builder& b, const Expr& member, const Expr& feature,
                    const softmax::Sums& sums) const;

  const Stage& stage;
  const Attention& anchor;
  Exprs group;
  int64_t members;
  Exprs shareAxes;  ///< One, or none
  Point point;
  Expr isLast;
  KeyRange old;
  KeyRange fresh;
};

Candidates decodeAttentionCandidates(const Problem& problem);
Candidates cpuDecodeAttentionCandidates(const Problem& problem);

}  // namespace smalti::internal::codegen
