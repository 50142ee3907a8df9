#pragma once

// Decode attention is fast where it reads a cache as it lies, and then takes the new keys. A cache
// whose new positions go at a start from data has those in its middle. But attention may take its
// keys in any order, so long as each keeps its score. After 5 cached positions, of which this
// sequence fills 3, one new key is taken last:
//
//   the key that is taken   past[0]  past[1]  past[2]  zero  zero  new
//   its position            0        1        2        4     5     3
//
// In a cache of a fixed size every old key keeps its position, and those that are being overwritten
// have no weight.

#include "engine/compiler/paging/find_append.h"

namespace smalti::internal::engine {

/// Reorders each Attention whose keys are those of `appends` that have a start. Each such start is
/// an Index that may be read anywhere, and `fresh` has the value that is each one's new part. The
/// graph is left untidy.
void takeNewKeysLast(Graph& graph, const std::vector<Append>& appends,
                     const std::vector<ValueId>& fresh);

}  // namespace smalti::internal::engine
