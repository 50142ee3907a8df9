#pragma once

// A decoder over a flat list of tokens from any number of sequences, with a paged KV cache.
// Prefill, a chunk of one, decode and any mix of those are the same graph.
//
// A layer's keys and values are a pool of pages, [pages * pageTokens, 2, ...], with the model's
// other dimensions inside the slot. With pages of 4 tokens, this step prefills 3 tokens of one
// sequence after 3 cached ones, and decodes the token at position 5 of another:
//
//   tokens     [17, 9, 30, -2]     -2 is sampled[1]: a token that the host has not read yet
//   positions  [ 3, 4,  5,  5]
//   tables     [ 0, 0,  0,  2]     where the pages of each token's sequence start in `pages`
//   pages      [ 7, 2,  7,  4]     both sequences share their first page
//   wanted     [ 2, 3]             the tokens that get logits
//
// Position p is in the slot pages[table + p / 4] * 4 + p % 4, so these tokens go to 31, 8, 9
// and 17. In each layer a kernel stores the step's keys and values there, and then an Attention
// reads the pool alone. That has one query, the token as its first batch axis, and KeyRanges that
// end after the token's position.
//
// The pools are outputs that a run only partly stores. The caller gives every run the same memory
// for them, and they keep the rest.

#include "engine/compiler/paging/one_token.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {

/// The sizes that a paged decoder is compiled for.
struct PagingLimits {
  int64_t pageTokens;
  int64_t pages;
  int64_t sequences;    ///< In one step
  int64_t tokens;       ///< In one step
  bool float8 = false;  ///< Whether the pools hold float8e4m3fn codes
};

/// The names of the ports above, all of which are Int32 but for the logits.
namespace paged {
constexpr const char* tokens = "tokens";
constexpr const char* sampled = "sampled";
constexpr const char* positions = "positions";
constexpr const char* tables = "tables";
constexpr const char* pages = "pages";
constexpr const char* wanted = "wanted";
constexpr const char* logits = "logits";
}  // namespace paged

/// For an integer that the generator itself wrote. A clamp serves to bound it, and no kernel
/// checks.
Expr asIndexBelow(const Expr& integer, const Expr& end);

/// Each graph has one symbol, so that its buckets are few. An input of `head` that has the name of
/// an output of `trunk` starts with that output.
struct PagedDecoder {
  /// For every token, all the layers.
  Graph trunk;
  /// For the wanted tokens, the last norm and matmul. It gives logits [wanted,
  /// vocabulary].
  Graph head;
};

/// Unless they hold float8, the pools have the type to which `arithmetic` rounds the operands of
/// attention.
PagedDecoder pageDecoder(OneToken step, const PagingLimits& limits, const Arithmetic& arithmetic);

}  // namespace smalti::internal::engine
