// ImageDecoder.

#define STB_IMAGE_IMPLEMENTATION
#define STB_IMAGE_STATIC
#define STBI_NO_STDIO
#define STBI_NO_LINEAR
#define STBI_ONLY_BMP
#define STBI_ONLY_JPEG
#define STBI_ONLY_PNG
#include <re2/re2.h>
#include <stb/stb_image.h>

#include <algorithm>
#include <climits>

#include "engine/segments/host_steps.h"
#include "engine/support/text.h"

namespace smalti::engine {
namespace {

using namespace std::string_view_literals;

constexpr int64_t mostPixels = int64_t{1} << 28;

/// These would otherwise pass for damaged files. ONNX lists all but GIF.
void refuseOtherFormats(std::string_view bytes) {
  constexpr std::pair<std::string_view, std::string_view> signatures[] = {
      {"II*\0"sv, "TIFF"},
      {"MM\0*"sv, "TIFF"},
      {"RIFF", "WebP"},
      {"GIF8", "GIF"},
      {"\0\0\0\x0CjP  "sv, "JPEG 2000"},
      {"\xFF\x4F\xFF\x51", "JPEG 2000"},
      {"P1", "PBM"},
      {"P4", "PBM"},
      {"P2", "plain-text PGM"},
      {"P3", "plain-text PPM"}};
  for (const auto& [signature, format] : signatures) {
    if (bytes.starts_with(signature))
      unsupported("it decodes JPEG, PNG, BMP and binary PGM and PPM, but not {}", format);
  }
}

void checkSize(int64_t width, int64_t height) {
  if (std::abs(width * height) > mostPixels)
    unsupported("the image is {} by {}, and the limit is 2^28 pixels", width, height);
}

/// Binary PGM and PPM. stb_image 2.27 misreads 16-bit ones, ignores the value that stands for
/// white, and leaves the pixels of a short file unwritten.
std::optional<Tensor> decodeNetpbm(re2::StringPiece bytes) {
  static const RE2 header(fmt::format(R"(P([56]){0}(\d+){0}(\d+){0}(\d+)\s)", R"((?:\s|#.*\n)+)"),
                          RE2::Latin1);
  int kind = 0, width = 0, height = 0;
  uint16_t white = 0;
  if (!RE2::Consume(&bytes, header, &kind, &width, &height, &white) || white == 0)
    return std::nullopt;
  checkSize(width, height);
  const size_t copies = kind == 5 ? 3 : 1, sampleBytes = white > 255 ? 2 : 1;
  if (bytes.size() < int64_t{width} * height * 3 / copies * sampleBytes) return std::nullopt;
  Tensor image(ElementType::UInt8, {height, width, 3});
  const std::span<uint8_t> samples = image.as<uint8_t>();
  for (size_t i = 0; i < samples.size(); ++i) {
    int value = 0;
    for (const uint8_t byte : bytes.substr(i / copies * sampleBytes, sampleBytes))
      value = value << 8 | byte;
    samples[i] = std::min((value * 255 + white / 2) / white, 255);
  }
  return image;
}

/// [height, width, 3]. As ONNX specifies, a damaged file gives no pixels.
Tensor decodeRgb(const Tensor& file) {
  if (file.type() != ElementType::UInt8 || file.shape().size() != 1)
    invalidInput("the input cannot be {}{}", nameOf(file.type()), listOf(file.shape()));
  if (file.bytes() > INT_MAX) unsupported("an image file holds at most 2 GB");
  const auto* bytes = reinterpret_cast<const stbi_uc*>(file.data());
  const int size = static_cast<int>(file.bytes());
  const std::string_view text(reinterpret_cast<const char*>(bytes), size);
  refuseOtherFormats(text);
  if (const std::optional<Tensor> image = decodeNetpbm(text)) return *image;

  int width = 0, height = 0, channels = 0;
  stbi_uc* pixels = nullptr;
  if (size > 0 && stbi_info_from_memory(bytes, size, &width, &height, &channels) != 0) {
    checkSize(width, height);
    pixels = stbi_load_from_memory(bytes, size, &width, &height, &channels, 3);
  }
  if (pixels == nullptr) return {ElementType::UInt8, {0, 0, 3}};
  return {ElementType::UInt8,
          {height, width, 3},
          {reinterpret_cast<std::byte*>(pixels), stbi_image_free}};
}

/// By ITU-R BT.601's weights, in 16-bit fixed point.
Tensor greyOf(const Tensor& image) {
  Tensor grey(ElementType::UInt8, {image.shape()[0], image.shape()[1], 1});
  const uint8_t* rgb = image.as<uint8_t>().data();
  for (uint8_t& pixel : grey.as<uint8_t>()) {
    pixel = (rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 0x8000) >> 16;
    rgb += 3;
  }
  return grey;
}

}  // namespace

HostStep imageStep(const Instruction& instruction) {
  const std::string format = instruction.text("pixel_format");
  if (!format.empty() && format != "RGB" && format != "BGR" && format != "Grayscale")
    invalidInput("pixel_format cannot be \"{}\"", format);
  return [format](Contents& inputs, Workspace& workspace) -> Contents {
    const Tensor image = decodeRgb(workspace.onHost(datumOf(inputs[0])));
    const std::span<uint8_t> samples = image.as<uint8_t>();
    for (size_t i = 0; i < samples.size() && format == "BGR"; i += 3)
      std::swap(samples[i], samples[i + 2]);
    return {Datum{format == "Grayscale" ? greyOf(image) : image, false, {.varyingSizes = 0b11}}};
  };
}

}  // namespace smalti::engine
