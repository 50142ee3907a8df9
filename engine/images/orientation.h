#pragma once

// Cameras store pixels as the sensor saw them, and say in an EXIF tag how to turn them.

#include "engine/images/decode_image.h"

namespace smalti::internal::engine {

/// What begins the EXIF block of a JPEG file, and that of some others.
constexpr std::string_view exifPrefix("Exif\0\0", 6);

/// From 1 to 8. As in any viewer, it is 1 if the block is damaged or has no such tag.
int orientationIn(std::string_view exif);

/// The pixels as a viewer shows them.
ops::Tensor upright(const Image& image);

}  // namespace smalti::internal::engine
