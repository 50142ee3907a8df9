#pragma once

// Elements as they are computed and as they lie in memory. Nothing here calls a library.

#include "codegen/llvm/function.h"

namespace smalti::internal::codegen::ir {

/// The scalar type of an expression: float for the 16-bit floats, i1 for Bool.
Type computeTypeOf(const Module& module, ElementType type);

/// The scalar type in memory. A Bool is a byte. The 16-bit floats are half and bfloat on a GPU,
/// and i16 on a CPU.
Type storageTypeOf(const Module& module, ElementType type);

/// These two take scalars or vectors. Floats round to nearest, ties to even.
Value fromStorage(Function& f, Value stored, ElementType type);
Value toStorage(Function& f, Value computed, ElementType type);

}  // namespace smalti::internal::codegen::ir
