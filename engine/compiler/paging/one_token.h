#pragma once

// A decoder as a function of one token, its position, and the KV cache of the tokens before it.
//
// A causal model gives a token the same logits whether it comes alone or within a prompt, so this
// one graph defines prefill too. It is the export traced for one sequence and one new token, with
// no padding. Whatever the export computes from its mask and its lengths is then a formula in the
// position, however it is spelt:
//
//   sum(attention_mask) - 1             position
//   cumsum(attention_mask)[-1] - 1      position
//   a sliding window's mask             position - key < 4096

#include "importers/onnx/onnx_import.h"

namespace smalti::internal::engine {

/// The longest context that there can be.
constexpr int64_t mostPositions = int64_t{1} << 20;

struct OneToken {
  /// Its inputs are the token, of shape [1,1] or [1], and then the others that are not formulas.
  Graph graph;
  /// The only symbol: the number of tokens before this one, from zero to the context's length
  /// less one.
  Expr position;

  int64_t contextLength() const { return position.bounds().high + 1; }
};

/// A `contextLength` of zero takes the model's own limit, or 2,048 if it shows none.
OneToken traceOneToken(const importers::OnnxModel& exported, int64_t contextLength);

}  // namespace smalti::internal::engine
