#pragma once

// One thread's share of a statement, as scalar code with vector accesses.
//
// The expressions of all its elements arrive together. Accesses whose offsets differ by a constant
// and whose masks are the same are merged into aligned vectors: with t the thread,
//
//   x[t*8], x[t*8 + 1], ... x[t*8 + 7]
//
// are one 16-byte load of halves, whichever elements of whichever outputs asked for them.

#include "codegen/gpu/thread.h"

namespace smalti::codegen {

ir::Values evaluate(Thread& thread, const Exprs& elements);
ir::Value evaluate(Thread& thread, const Expr& scalar);

/// Performs the writes, with their loads issued as far ahead as registers allow. `beforeWriting`
/// is called before the first of them.
void store(Thread& thread, const std::vector<Write>& writes,
           const std::function<void()>& beforeWriting = {});

}  // namespace smalti::codegen
