#pragma once

// A task's part of a convolution's input, copied to scratch memory with its padding, so that the
// loops over it have no masks, whatever expression the input is.

#include "codegen/templates/common/handover.h"
#include "codegen/templates/cpu/common/parts.h"

namespace smalti::internal::codegen::cpu {

/// What a band of output lines reads. Lines are counted along the first window, and are whole
/// along the others.
class Patch {
 public:
  /// Has room for `lines` output lines and `channels` channels. The channel varies fastest, unless
  /// `planar`. With `wholeLines` it also has room for the inputs that no window reads.
  Patch(const Problem& problem, int64_t lines, int64_t channels, bool planar,
        bool wholeLines = false);

  int64_t bytes() const;

  /// Copies it for the image that `image` names.
  void fill(Builder& b, const Point& image, const Share& lines, const Share& channels);

  /// Instead, writes only the padding of a patch with two windows, for the caller to fill the rest.
  void clearPadding(Builder& b, const Share& lines);

  /// The offset of the first tap of an output pixel, whose line counts from the band's first.
  Expr offsetOf(const Exprs& pixel) const;
  int64_t stride(int window) const { return strides_[window]; }
  int64_t tapStride(int window) const;
  int64_t channelStride() const { return channelStride_; }
  int buffer() const { return buffer_; }

 private:
  const Problem& problem_;
  const Conv& conv_;
  bool planar_;
  std::vector<int64_t> strides_;  ///< For each window
  int64_t channelStride_;
  int64_t elements_;
  int buffer_ = 0;
};

}  // namespace smalti::internal::codegen::cpu
