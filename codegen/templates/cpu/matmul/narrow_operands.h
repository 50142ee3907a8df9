#pragma once

// Which matmuls can use the instructions for operands narrower than their sums, and how.
//
// Quantised operands are bytes less a zero point. Every x86 multiplies 16-bit integers, which hold
// such differences, and adds the matmuls without saturating. The instructions for bytes are twice
// as fast or more, so where the weights fit in Int8 the zero point comes out of the sum:
//
//   sum((x - zero) * w) = sum(x * w) - zero * sum(w)

#include <optional>

#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen::cpu {

struct NarrowOperands {
  ElementType leftType;
  ElementType rightType;
  /// The left operand plus `shift`, which fits in `leftType`, as `shift` itself does.
  Expr left;
  Expr shift;  ///< The same all along the depth
};

/// For the sum over `depth` of left * right. Nothing if the kernel's own type must serve.
std::optional<NarrowOperands> narrowOperands(const Problem& problem, const Expr& left,
                                             const Expr& right, const Exprs& depth);

}  // namespace smalti::internal::codegen::cpu
