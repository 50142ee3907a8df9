// PBM, PGM and PPM.

#include <re2/re2.h>

#include <algorithm>

#include "engine/images/decoders.h"

namespace smalti::internal::engine {
namespace {

/// What follows a file's header.
struct Samples {
  int kind;  ///< 1 to 3 are the three formats as text, and 4 to 6 as bytes
  int width;
  int white;
  re2::StringPiece rest;

  bool isBitmap() const { return kind % 3 == 1; }

  /// Positions are asked for in order.
  int at(size_t position) {
    if (kind <= 3) {
      static const RE2 digit(R"((?:\s|#.*\n)*([01]))", RE2::Latin1);
      static const RE2 number(R"((?:\s|#.*\n)*(\d+)\s)", RE2::Latin1);
      uint16_t sample = 0;
      if (!RE2::Consume(&rest, isBitmap() ? digit : number, &sample))
        ops::invalidInput("the file is cut short or damaged at sample {}", position);
      return sample;
    }
    const size_t bytes = white > 255 ? 2 : 1, column = position % width;
    const size_t first =
        isBitmap() ? position / width * ((width + 7) / 8) + column / 8 : position * bytes;
    if (first + bytes > rest.size()) refuseTruncated();
    int sample = 0;
    for (const uint8_t byte : rest.substr(first, bytes)) sample = sample << 8 | byte;
    return isBitmap() ? sample >> (7 - column % 8) & 1 : sample;
  }

  template <class Level>
  void scaleInto(std::span<Level> levels) {
    constexpr int64_t most = std::numeric_limits<Level>::max();
    for (size_t position = 0; position < levels.size(); ++position) {
      const int sample = isBitmap() ? 1 - at(position) : at(position);  // A bitmap's 1 is black
      levels[position] = std::min((sample * most + white / 2) / white, most);
    }
  }
};

}  // namespace

Image decodeNetpbm(std::string_view file, Depth depth) {
  static const RE2 sizes(R"(P([1-6])(?:\s|#.*\n)+(\d+)(?:\s|#.*\n)+(\d+)(?:\s|#.*\n))",
                         RE2::Latin1);
  static const RE2 range(R"((?:\s|#.*\n)*(\d+)\s)", RE2::Latin1);
  re2::StringPiece rest(file);
  int kind = 0, width = 0, height = 0;
  uint16_t white = 1;
  if (!RE2::Consume(&rest, sizes, &kind, &width, &height) ||
      (kind % 3 != 1 && (!RE2::Consume(&rest, range, &white) || white == 0))) {
    ops::invalidInput("its header is cut short or damaged");
  }
  const bool isWide = white > 255 && depth == Depth::Kept;
  Image image{allocatePixels(isWide ? ops::ElementType::UInt16 : ops::ElementType::UInt8, height,
                             width, kind % 3 == 0 ? 3 : 1)};
  Samples samples{kind, width, white, rest};
  if (isWide) {
    samples.scaleInto(image.pixels.as<uint16_t>());
  } else {
    samples.scaleInto(image.pixels.as<uint8_t>());
  }
  return image;
}

}  // namespace smalti::internal::engine
