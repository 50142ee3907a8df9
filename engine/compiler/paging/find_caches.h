#pragma once

// Finds a decoder's KV caches by their structure. A cache is an input that some output continues by
// one position, and that only the keys and values of Attentions read, continued in the same way.

#include "engine/compiler/paging/one_token.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {

/// One tensor of keys or of values, in the graph of one token.
struct KvCache {
  std::string name;  ///< Of the input
  int dimension;     ///< Along which positions lie
  ValueId fresh;     ///< The token's own part, in which that dimension is one
  ValueId present;   ///< The input followed by `fresh`
};

/// Afterwards the graph's only output is the logits, and nothing but each `present` reads a past
/// input. Those are the only computed values whose shapes depend on the position; and of inner
/// axes, only those of Reduces and the keys of Attentions do. Those Attentions have KeyRanges.
///
/// The graph is not tidy, so that the caches that nothing reads keep their numbers.
std::vector<KvCache> findCaches(OneToken& step, const Arithmetic& arithmetic);

}  // namespace smalti::internal::engine
