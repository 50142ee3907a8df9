#pragma once

// Attention over a paged KV cache has one query, with the step's tokens as a batch axis. So the
// decode templates run it as it is, a token at a time. This tells a template which tokens it may
// take together instead, as the queries of a prefill.

#include <functional>
#include <optional>

#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen {

/// Two tokens with the same `sequence` have the same keys and values, up to the smaller `position`.
struct PagedKeys {
  Expr token;     ///< One of the batch axes
  Expr sequence;  ///< Over `token`: where its page table starts. Zero if there is only one.
  Expr position;  ///< An Index, over `token`: its last key
};

/// The Index before the end of the key ranges, if they end so.
Expr lastKeyOf(const Attention& attention);

/// Nothing unless the expressions prove that.
std::optional<PagedKeys> asPaged(const Attention& attention);

/// Those of taskAxesOf() that tell the KV heads apart.
Exprs headAxesOf(const Attention& attention, const PagedKeys& paged);

/// `stage` for one KV head and a run of tokens, which are its queries: it has no batch. `ofRow`
/// puts an expression at the token and the head of `query`. The caller places the keys, the values
/// and the key ranges.
Stage withQueries(Stage stage, const Expr& query, const std::function<Expr(const Expr&)>& ofRow);

}  // namespace smalti::internal::codegen
