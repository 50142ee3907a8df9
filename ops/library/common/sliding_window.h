#pragma once

#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {

/// How a window slides along one spatial dimension.
struct Slide {
  Expr input;
  int64_t kernel, stride, dilation;
  Expr before, after;  ///< Padding
  Expr output;

  /// From the first tap to the last.
  int64_t span() const { return (kernel - 1) * dilation + 1; }
  /// Where a tap of the window at `position` lies in the input.
  Expr source(const Expr& position, const Expr& tap) const {
    return position * stride + tap * dilation - before;
  }
};

/// Checks a convolution's weight, and takes the kernel's size from it.
WindowOptions withKernelOf(const Array& input, const Array& weight, WindowOptions options,
                           int64_t groups);

/// The checked options for each of `sizes`, with explicit padding only and no output size.
std::vector<Slide> parseSlides(const Shape& sizes, const WindowOptions& options);
/// The same, with automatic padding and output sizes worked out. Only a pooling's window may
/// overhang the padded input.
std::vector<Slide> slidesOver(GraphBuilder& builder, const Shape& sizes,
                              const WindowOptions& options, bool mayOverhang = false);
/// Beside automatic padding, explicit pads must be zeros or repeat it.
void checkPads(GraphBuilder& builder, const std::vector<Slide>& slides,
               const WindowOptions& options);

Shape outputsOf(const std::vector<Slide>& slides);
Shape kernelsOf(const std::vector<Slide>& slides);

}  // namespace smalti::internal::inline ops
