#include "engine/images/decode_image.h"

#include <limits>

#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

template <class Level>
void convertPixels(const ops::Tensor& from, const ops::Tensor& to) {
  const int64_t stored = from.shape()[2], wanted = to.shape()[2];
  const int step = stored >= 3 ? 1 : 0;  // From red to green
  const std::span<const Level> levels = from.as<Level>();
  Level* next = to.as<Level>().data();
  for (size_t first = 0; first < levels.size(); first += stored) {
    const uint32_t red = levels[first], green = levels[first + step];
    const uint32_t blue = levels[first + step + step];
    if (wanted == 1) {
      *next++ = (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16;
      continue;
    }
    for (const uint32_t level : {red, green, blue}) *next++ = level;
    if (wanted == 4)
      *next++ = stored % 2 == 0 ? levels[first + stored - 1] : std::numeric_limits<Level>::max();
  }
}

}  // namespace

ops::Tensor withChannels(const ops::Tensor& pixels, int channels) {
  if (channels != 1 && channels != 3 && channels != 4)
    ops::invalidInput("an image has 1, 3 or 4 channels, not {}", channels);
  if (pixels.shape()[2] == channels) return pixels;
  ops::Tensor converted(pixels.type(), {pixels.shape()[0], pixels.shape()[1], channels});
  if (pixels.type() == ops::ElementType::UInt8) {
    convertPixels<uint8_t>(pixels, converted);
  } else {
    convertPixels<uint16_t>(pixels, converted);
  }
  return converted;
}

}  // namespace smalti::internal::engine
