#pragma once

// A decoder for each format, and what they share.

#include "engine/images/decode_image.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {

Image decodeBmp(std::string_view file, Depth depth);
Image decodeJpeg(std::string_view file, Depth depth);
Image decodeNetpbm(std::string_view file, Depth depth);
Image decodePng(std::string_view file, Depth depth);
Image decodeWebp(std::string_view file, Depth depth);

/// Zeroed. It refuses a size over the limit, so a decoder calls it before it does any work.
ops::Tensor allocatePixels(ops::ElementType type, int64_t height, int64_t width, int channels);

[[noreturn]] void refuseTruncated();

/// What begins the EXIF block of a JPEG file, and that of some others.
constexpr std::string_view exifPrefix("Exif\0\0", 6);

/// From 1 to 8. As in any viewer, it is 1 if the block is damaged or has no such tag.
int orientationIn(std::string_view exif);

}  // namespace smalti::internal::engine
