#include "engine/images/decode_image.h"

#include <re2/re2.h>

#include "engine/images/decoders.h"

namespace smalti::internal::engine {

ops::Tensor allocatePixels(ops::ElementType type, int64_t height, int64_t width, int channels) {
  constexpr int64_t mostPixels = int64_t{1} << 28;
  if (width < 1 || height < 1) ops::invalidInput("its size is {}x{}", width, height);
  if (height > mostPixels / width)
    ops::unsupported("its size is {}x{}, and the limit is 2^28 pixels", width, height);
  return {type, {height, width, channels}};
}

void refuseTruncated() { ops::invalidInput("the file is cut short"); }

std::optional<ImageFormat> imageFormatOf(std::string_view file) {
  constexpr auto bytes = RE2::Latin1;
  static const struct {
    RE2 signature;
    ImageFormat format;
  } known[] = {
      {{R"(\xFF\xD8\xFF)", bytes}, {"JPEG", decodeJpeg}},
      {{R"(\x89PNG)", bytes}, {"PNG", decodePng}},
      {{R"(RIFF\C{4}WEBP)", bytes}, {"WebP", decodeWebp}},
      {{R"(BM\C{13}\x00{3})", bytes}, {"BMP", decodeBmp}},  // The zeros end the header's size
      {{R"(P[1-6](#|\s+[#\d]))", bytes}, {"Netpbm", decodeNetpbm}},
      {{R"(GIF8[79]a)", bytes}, {"GIF"}},
      {{R"(II\*\x00|MM\x00\*)", bytes}, {"TIFF"}},
      {{R"(\x00{3}\x0CjP  |\xFF\x4F\xFF\x51)", bytes}, {"JPEG 2000"}},
      {{R"(\C{4}ftyp(hei[cx]|mif1))", bytes}, {"HEIF"}},
      {{R"(\C{4}ftypavi[fs])", bytes}, {"AVIF"}}};
  for (const auto& [signature, format] : known) {
    re2::StringPiece start(file);
    if (RE2::Consume(&start, signature)) return format;
  }
  return std::nullopt;
}

Image decodeImage(std::string_view file, Depth depth) {
  constexpr std::string_view decoded = "JPEG, PNG, WebP, BMP, PBM, PGM and PPM";
  const std::optional<ImageFormat> format = imageFormatOf(file);
  if (!format) {
    ops::invalidInput("cannot decode the file: it is {}",
                      file.empty() ? "empty" : fmt::format("none of {}", decoded));
  }
  if (format->decode == nullptr)
    ops::unsupported("Smalti decodes {}, but not {}", decoded, format->name);
  return inContext(fmt::format("cannot decode the {} image", format->name),
                   [&] { return format->decode(file, depth); });
}

}  // namespace smalti::internal::engine
