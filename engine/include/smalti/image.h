#pragma once

// Image files: JPEG, PNG, WebP, BMP, PBM, PGM and PPM.

#include <optional>

#include "smalti/tensor.h"

namespace smalti {

struct ImageFormat {
  std::string_view name;
  bool decodable;  ///< False for one that is only recognised, such as TIFF
};

/// What a file is, by its first 32 bytes; nothing if it is no image.
SMALTI_API std::optional<ImageFormat> imageFormatOf(std::span<const std::byte> start);

/// A file's pixels as [height, width, channels], turned upright as its EXIF tag says. The channels
/// are grey (1), RGB (3) or RGB and alpha (4). The type is UInt8, or UInt16 if the file has more
/// than 8 bits, and its greatest value is white. The limit is 2^28 pixels.
SMALTI_API Tensor decodeImage(std::span<const std::byte> file, int channels = 3);

}  // namespace smalti
