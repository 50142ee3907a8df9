// WebP, through libwebp.

#include <webp/decode.h>
#include <webp/demux.h>

#include "engine/images/decoders.h"

namespace smalti::internal::engine {

Image decodeWebp(std::string_view file, Depth) {
  const WebPData data{reinterpret_cast<const uint8_t*>(file.data()), file.size()};
  WebPDemuxState state = WEBP_DEMUX_PARSE_ERROR;
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> chunks(WebPDemuxPartial(&data, &state),
                                                                    WebPDemuxDelete);
  if (state != WEBP_DEMUX_DONE && state != WEBP_DEMUX_PARSE_ERROR) refuseTruncated();
  WebPBitstreamFeatures features;
  if (!chunks || WebPGetFeatures(data.bytes, data.size, &features) != VP8_STATUS_OK)
    ops::invalidInput("its headers are damaged");
  if (features.has_animation != 0) ops::unsupported("it is animated");

  const int channels = features.has_alpha != 0 ? 4 : 3;
  Image image{allocatePixels(ops::ElementType::UInt8, features.height, features.width, channels)};
  const auto decode = channels == 4 ? WebPDecodeRGBAInto : WebPDecodeRGBInto;
  if (decode(data.bytes, data.size, image.pixels.as<uint8_t>().data(), image.pixels.bytes(),
             features.width * channels) == nullptr) {
    ops::invalidInput("its pixels are damaged");
  }

  if (WebPChunkIterator exif; WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif) != 0) {
    image.orientation =
        orientationIn({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return image;
}

}  // namespace smalti::internal::engine
