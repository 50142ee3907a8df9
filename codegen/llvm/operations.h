#pragma once

// Expression nodes as LLVM instructions, for every target. Nothing here calls a library, traps or
// is undefined on any input. Operands may mix scalars with vectors of one length.

#include "codegen/llvm/function.h"
#include "codegen/tile/program.h"

namespace smalti::internal::codegen::ir {

/// A Constant node, as a scalar.
Value emitConstant(const Module& module, const Expr& node);

/// A CheckedIndex, or any node from Add to Sqrt but Power, given the values of its operands.
/// expandMath() removes the other functions.
Value emitOperation(Function& f, const Expr& node, Values operands);

/// The fault that `node` can report, if any.
Fault faultOf(const Expr& node);

/// For such a node: true in the lanes where it does.
Value emitFaultCondition(Function& f, const Expr& node, Values operands);

/// `left` and `right`, of type `type`, combined.
Value emitCombine(Function& f, Combiner combiner, ElementType type, Value left, Value right);

}  // namespace smalti::internal::codegen::ir
