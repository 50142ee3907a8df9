#pragma once

// The schedules of a convolution.

#include "codegen/templates/common/handover.h"
#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen::cpu {

/// Any convolution, as a matmul of pixels by features.
Program directConv(const Problem& problem);
double directConvCycles(const Problem& problem);

/// The same with vectors along the pixels. It needs constant weights and a short stride.
bool suitsPlanarConv(const Stage& stage);
Program planarConv(const Problem& problem);
double planarConvCycles(const Problem& problem);

/// One whose groups have a single channel and a single feature.
bool isDepthwise(const Conv& conv);
Program depthwiseConv(const Problem& problem, const Neighbours& neighbours);
double depthwiseConvCycles(const Problem& problem);

/// The sides of the squares of outputs in which Winograd's algorithm can compute it. There are some
/// for a dense 3x3 of stride one, in Float32 or quantised, with constant weights and enough
/// channels.
std::vector<int> winogradSquares(const Problem& problem);
Program winogradConv(const Problem& problem, int outputs);
double winogradConvCycles(const Problem& problem, int outputs);

}  // namespace smalti::internal::codegen::cpu
