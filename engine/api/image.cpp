#include "engine/api/bridge.h"
#include "engine/images/channels.h"
#include "engine/images/orientation.h"

#include "smalti/image.h"

namespace smalti {

using namespace detail;

namespace {

std::string_view textOf(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace

std::optional<ImageFormat> imageFormatOf(std::span<const std::byte> start) {
  const std::optional<engine::ImageFormat> format = engine::imageFormatOf(textOf(start));
  if (!format) return std::nullopt;
  return ImageFormat{format->name, format->decode != nullptr};
}

Tensor decodeImage(std::span<const std::byte> file, int channels) try {
  const ops::Tensor pixels =
      engine::upright(engine::decodeImage(textOf(file), engine::Depth::Kept));
  return Access::wrap(engine::withChannels(pixels, channels));
} catch (...) {
  rethrowPublicly();
}

}  // namespace smalti
