#pragma once

// Prefill over a paged KV cache. Decode attention has a task for each token and KV head. Each first
// finds the run round its token: the consecutive positions of one sequence, within an aligned block
// of the step's tokens. If that is long, one of its tasks takes all its queries in register tiles,
// and the others do nothing. So one kernel serves any mix of prefill and decode.

#include "codegen/templates/common/decode_attention.h"

namespace smalti::internal::codegen::cpu {

/// Writes that part of a task, and gives whether its token is still to be done alone.
Expr attendToRun(Builder& b, const Problem& problem, const DecodeAttentionTask& task);

}  // namespace smalti::internal::codegen::cpu
