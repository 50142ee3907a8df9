#pragma once

// A task's part of a convolution's input, copied to scratch memory with its padding, so that the
// loops over it have no masks, whatever expression the input is.

#include "codegen/templates/common/handover.h"
#include "codegen/templates/cpu/common/parts.h"

namespace smalti::internal::codegen::cpu {

/// Whether a convolution's input moves less along a line than along the channels.
bool liesInPlanes(const Problem& problem, const Conv& conv);

struct PatchShape {
  bool planar = false;      ///< Otherwise the channel varies fastest
  bool wholeLines = false;  ///< Whether there is room too for the inputs that no window reads
  int64_t run = 1;  ///< The outputs along the last window are rounded up to a multiple of it
};

/// What a band of output lines reads. Lines are counted along the first window, and are whole
/// along the others.
class Patch {
 public:
  /// Has room for `lines` output lines and `channels` channels.
  Patch(const Problem& problem, int64_t lines, int64_t channels, PatchShape shape = {});

  int64_t bytes() const;

  /// Copies it for the image that `image` names. If there are `margins`, it writes only so much of
  /// the padding on either side along each window.
  void fill(Builder& b, const Point& image, const Share& lines, const Share& channels,
            const Exprs& margins = {});

  /// Instead, writes only the padding of a patch with two windows, for the caller to fill the rest.
  void clearPadding(Builder& b, const Share& lines);

  /// The offset of the first tap of an output pixel, whose line counts from the band's first.
  Expr offsetOf(const Exprs& pixel) const;
  const Expr& stride(int window) const { return strides_[window]; }
  Expr tapStride(int window) const;
  const Expr& channelStride() const { return channelStride_; }
  int buffer() const { return buffer_; }

  /// The taps and a group's channels, in the patch's order.
  Exprs depthAxes() const;
  /// Loops over those, but for the innermost ones that are one stride apart. `body` gets their
  /// number, the offset of each from a pixel's first tap, and the steps of the depth before them.
  using RunBody = std::function<void(const Expr& length, const Line& offset, const Expr& done)>;
  /// Of the first few windows, it may take only some `taps`.
  void forEachRun(Builder& b, const RunBody& body, const std::vector<Share>& taps = {}) const;

 private:
  Expr spanAlong(size_t window, const Expr& lines) const;
  /// Also makes Parameters of the strides that depend on the bucket.
  void allocate(Builder& b);

  const Problem& problem_;
  const Conv& conv_;
  PatchShape shape_;
  Exprs strides_;  ///< For each window
  Expr channelStride_;
  int64_t elements_;
  int buffer_ = 0;
};

}  // namespace smalti::internal::codegen::cpu
