#pragma once

namespace smalti::internal::codegen::ir {

/// LLVM 22's SPIR-V back end remembers each block's label in a static table that it never clears,
/// under the function's address and the block's number. A later function at the same address would
/// get the earlier one's labels, and be silently wrong. This adds a last machine pass that gives no
/// two blocks in the process the same number. Call it before any back end runs, as often as you
/// like.
void keepSpirvLabelsApart();

}  // namespace smalti::internal::codegen::ir
