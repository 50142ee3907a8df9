#include "smalti/image.h"

#include "engine/api/common/bridge.h"
#include "engine/images/decode_image.h"

namespace smalti {

using namespace detail;

std::optional<ImageFormat> imageFormatOf(std::span<const std::byte> start) {
  const std::optional<engine::ImageFormat> format = engine::imageFormatOf(asFile(start).text());
  if (!format) return std::nullopt;
  return ImageFormat{format->name, format->decode != nullptr};
}

Tensor decodeImage(std::span<const std::byte> file, int channels) try {
  const ops::Tensor pixels =
      engine::upright(engine::decodeImage(asFile(file).text(), engine::Depth::Kept));
  return Access::wrap(engine::withChannels(pixels, channels));
} catch (...) {
  rethrowPublicly();
}

}  // namespace smalti
