#pragma once

// A decoder for each format, and what they share.

#include "engine/images/decode_image.h"

namespace smalti::internal::engine {

Image decodeBmp(std::string_view file, Depth depth);
Image decodeJpeg(std::string_view file, Depth depth);
Image decodeNetpbm(std::string_view file, Depth depth);
Image decodePng(std::string_view file, Depth depth);
Image decodeWebp(std::string_view file, Depth depth);

/// Zeroed. It refuses a size over the limit, so a decoder calls it before it does any work.
ops::Tensor allocatePixels(ops::ElementType type, int64_t height, int64_t width, int channels);

[[noreturn]] void refuseTruncated();

}  // namespace smalti::internal::engine
