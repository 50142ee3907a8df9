#pragma once

// Image files, for the ImageDecoder operator and the public API. A file may be hostile.

#include <optional>
#include <string_view>

#include "ops/types/tensor.h"

namespace smalti::internal::engine {

/// What becomes of samples that have more than 8 bits.
enum class Depth { Bytes, Kept };

struct Image {
  /// [height, width, channels] of UInt8 or UInt16, whose greatest value is white. The channels are
  /// grey or RGB, and then alpha if the file has any.
  ops::Tensor pixels;
  /// EXIF's number for how the pixels are stored; 1 is upright.
  int orientation = 1;
};

struct ImageFormat {
  std::string_view name;
  /// Null for a format that we only recognise.
  Image (*decode)(std::string_view file, Depth depth) = nullptr;
};

/// By a file's first 32 bytes.
std::optional<ImageFormat> imageFormatOf(std::string_view file);

/// A file that is damaged, cut short or no image is an InvalidInput error. One that is too large,
/// or in a format that we only recognise, is Unsupported.
Image decodeImage(std::string_view file, Depth depth);

/// The pixels as a viewer shows them.
ops::Tensor upright(const Image& image);

/// An Image's pixels as grey (1 channel), RGB (3) or RGB and alpha (4). Alpha is dropped, not
/// blended, or is added as opaque. Grey is by ITU-R BT.601's weights.
ops::Tensor withChannels(const ops::Tensor& pixels, int channels);

}  // namespace smalti::internal::engine
