#pragma once

// What the scheduler asks of one step, and what the step gives back.

#include <array>

#include "smalti/generation.h"

namespace smalti::internal::engine {

/// The most of the likeliest tokens that a request may have reported, as in OpenAI's API.
constexpr int mostTopLogprobs = 20;

/// How to choose one sequence's next token.
struct SamplerRow {
  Sampling sampling;
  float draw = 0;                  ///< The random number, from 0 up to 1
  std::optional<int> topLogprobs;  ///< As GenerationRequest::logprobs
  std::vector<uint32_t> mask;      ///< Empty if any token may come
  /// If it has penalties: each of its distinct tokens, and how often that has been generated.
  std::vector<std::array<int32_t, 2>> seen;
  /// The row of the step before that gave its last token, if `seen` cannot count that yet.
  std::optional<int> unreadRow;
};

/// A run of one sequence's tokens.
struct Chunk {
  RequestId request;
  int64_t end;             ///< The position after its last token
  std::optional<int> row;  ///< If it ends the sequence so far, so that a token is chosen after it
};

struct Batch {
  std::vector<Chunk> chunks;
  /// As engine/compiler/paging/paged_decoder.h describes them.
  std::vector<int32_t> tokens, positions, tables, pages, wanted;
  std::vector<SamplerRow> rows;  ///< One for each of `wanted`

  bool empty() const { return chunks.empty(); }
};

/// What is chosen for one row.
struct Sampled {
  int32_t token = -1;  ///< Negative if the logits allow no choice
  float logprob = 0;
  std::vector<TokenLogprob> top;
};

}  // namespace smalti::internal::engine
