#pragma once

// One thread's share of a statement, as scalar code with vector accesses.
//
// The expressions of all its elements arrive together. Accesses whose offsets differ by a constant
// and whose masks are the same are merged into aligned vectors: with t the thread,
//
//   x[t*8], x[t*8 + 1], ... x[t*8 + 7]
//
// are one 16-byte load of halves, whichever elements of whichever outputs asked for them.

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

ir::Values evaluate(Thread& thread, const Exprs& elements);
ir::Value evaluate(Thread& thread, const Expr& scalar);

/// Whether the largest of these Float32s is finite, and would be infinite as a Float16. A store
/// asks for each vector, since the assembler puts off a longer chain of maxima and spills their
/// operands.
ir::Value overflowsFloat16(ir::Function& f, const ir::Values& values);

/// Adds this thread's part of storing `value`, a tile over two `axes`, in a stage.
void addWrites(Thread& thread, int memory, const Staging& staging, const Exprs& axes,
               const Expr& value, const Distribution& distribution, std::vector<Write>& writes);

/// Performs the writes, with their loads issued as far ahead as registers allow. `beforeWriting`
/// is called before the first of them.
void store(Thread& thread, const std::vector<Write>& writes,
           const std::function<void()>& beforeWriting = {});

/// The same in two halves, between which the values may wait in registers: each vector as it will
/// be stored, and then its store. A vector that is only copied needs no instruction after its load.
ir::Values computeVectors(Thread& thread, const std::vector<Write>& writes);
void storeVectors(Thread& thread, const std::vector<Write>& writes,
                  const std::function<ir::Value(size_t vector)>& valueOf);

/// Of the element at `offset` in a memory.
Address globalAddressOf(Thread& thread, int memory, const Expr& offset);
Address sharedAddressOf(Thread& thread, int memory, const Expr& offset);

}  // namespace smalti::internal::codegen
