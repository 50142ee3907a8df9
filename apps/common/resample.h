#pragma once

#include <smalti/tensor.h>

namespace smalti {

/// A part of an image, in pixels.
struct Rectangle {
  int64_t left, top, width, height;
};

/// That part of a [height, width, channels] image of uint8 or uint16, at a new size. The filter is
/// Mitchell's cubic, widened to cover every pixel, where it shrinks, and Catmull-Rom's where it
/// enlarges. Only the result is rounded.
Tensor resample(const Tensor& image, const Rectangle& part, int64_t width, int64_t height);

}  // namespace smalti
