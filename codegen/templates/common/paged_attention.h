#pragma once

// Attention over a paged KV cache has one query, with the step's tokens as a batch axis. So the
// decode templates run it as it is, a token at a time. This tells a template which tokens it may
// take together instead, as the queries of a prefill.

#include <optional>

#include "ops/graph/primitives.h"

namespace smalti::internal::codegen {

/// Two tokens with the same `sequence` have the same keys and values, up to the smaller `position`.
struct PagedKeys {
  Expr token;     ///< One of the batch axes
  Expr sequence;  ///< Over `token`: where its page table starts. Zero if there is only one.
  Expr position;  ///< An Index, over `token`: its last key
};

/// Nothing unless the expressions prove that.
std::optional<PagedKeys> asPaged(const Attention& attention);

}  // namespace smalti::internal::codegen
