#pragma once

#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen::cpu {

/// The kernel with `contract` for its anchor, on the instructions for bfloat16s or for quantised
/// integers; no candidate unless they apply. The left operand is zero except where `inside`.
Candidates narrowGemm(const Problem& problem, Contract contract, const Expr& inside);
/// For a matmul without a batch for which that has a candidate.
double narrowGemmCycles(const Problem& problem, const Contract& contract);

/// No candidate unless the weights stay packed as codes.
Candidates quantisedGemm(const Problem& problem);
/// Given such weights; no candidate unless the left operand may be rounded to bytes, and that pays.
Candidates roundedGemm(const Problem& problem);

/// No candidate unless both operands run along K, and the columns or the rows are few.
Candidates dotProductGemm(const Problem& problem, const Contract& contract);

/// The kernel, with `contract` for its anchor.
Program matmul(const Problem& problem, const Contract& contract);

}  // namespace smalti::internal::codegen::cpu
