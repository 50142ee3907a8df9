// Cameras store pixels as the sensor saw them, and say in an EXIF tag how to turn them.

#include <algorithm>

#include "engine/images/decoders.h"

namespace smalti::internal::engine {

int orientationIn(std::string_view exif) {
  if (exif.starts_with(exifPrefix)) exif.remove_prefix(exifPrefix.size());
  const bool bigEndian = exif.starts_with("MM");
  const auto numberAt = [&](size_t offset, size_t bytes) {
    size_t number = 0;
    for (size_t i = 0; i < bytes && offset + bytes <= exif.size(); ++i)
      number = number << 8 | static_cast<uint8_t>(exif[offset + (bigEndian ? i : bytes - 1 - i)]);
    return number;
  };

  // The block is a TIFF file. Its first directory is a count, and then that many entries, each of a
  // tag, a type, a length and a value.
  constexpr size_t orientationTag = 0x112, longType = 4, entryBytes = 12;
  const size_t directory = numberAt(4, 4);
  for (size_t i = 0, count = numberAt(directory, 2); i < count; ++i) {
    const size_t entry = directory + 2 + i * entryBytes;
    if (numberAt(entry, 2) != orientationTag) continue;
    const size_t value = numberAt(entry + 8, numberAt(entry + 2, 2) == longType ? 4 : 2);
    if (value >= 1 && value <= 8) return static_cast<int>(value);
  }
  return 1;
}

ops::Tensor upright(const Image& image) {
  const auto& [stored, orientation] = image;
  if (orientation == 1) return stored;
  const int64_t height = stored.shape()[0], width = stored.shape()[1];
  const int64_t pixelBytes = stored.bytes() / (height * width);
  // A pixel's stored row and column are mirrored, and then perhaps exchanged.
  const bool mirrorsRows =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const bool mirrorsColumns =
      orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const bool transposes = orientation >= 5;
  ops::Tensor turned(stored.type(),
                     {transposes ? width : height, transposes ? height : width, stored.shape()[2]});
  // In bands, since a transposed row's pixels each go to another page.
  constexpr int64_t bandRows = 32;
  const std::byte* const from = stored.data();
  std::byte* const to = turned.data();
  for (int64_t top = 0; top < height; top += bandRows) {
    for (int64_t column = 0; column < width; ++column) {
      const int64_t x = mirrorsColumns ? width - 1 - column : column;
      for (int64_t row = top; row < std::min(top + bandRows, height); ++row) {
        const int64_t y = mirrorsRows ? height - 1 - row : row;
        const std::byte* source = from + (row * width + column) * pixelBytes;
        std::byte* target = to + (transposes ? x * height + y : y * width + x) * pixelBytes;
        for (int64_t k = 0; k < pixelBytes; ++k) target[k] = source[k];
      }
    }
  }
  return turned;
}

}  // namespace smalti::internal::engine
