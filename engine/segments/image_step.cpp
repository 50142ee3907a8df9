// ImageDecoder.

#define STB_IMAGE_IMPLEMENTATION
#define STB_IMAGE_STATIC
#define STBI_NO_STDIO
#define STBI_NO_LINEAR
#define STBI_ONLY_BMP
#define STBI_ONLY_JPEG
#define STBI_ONLY_PNG
#define STBI_ONLY_PNM
#include <stb/stb_image.h>

#include <algorithm>
#include <climits>

#include "engine/segments/host_steps.h"
#include "engine/support/text.h"

namespace smalti::engine {
namespace {

using namespace std::string_view_literals;

constexpr int64_t mostPixels = int64_t{1} << 28;

/// ONNX lists these formats too.
void refuseOtherFormats(std::string_view bytes) {
  constexpr std::pair<std::string_view, std::string_view> signatures[] = {
      {"II*\0"sv, "TIFF"},
      {"MM\0*"sv, "TIFF"},
      {"RIFF", "WebP"},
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

/// [height, width, 3]. As ONNX specifies, a damaged file gives no pixels.
Tensor decodeRgb(const Tensor& file) {
  if (file.type() != ElementType::UInt8 || file.shape().size() != 1)
    invalidInput("the input cannot be {}{}", nameOf(file.type()), listOf(file.shape()));
  if (file.bytes() > INT_MAX) unsupported("an image file holds at most 2 GB");
  const auto* bytes = reinterpret_cast<const stbi_uc*>(file.data());
  const int size = static_cast<int>(file.bytes());
  refuseOtherFormats({reinterpret_cast<const char*>(bytes), static_cast<size_t>(size)});

  int width = 0, height = 0, channels = 0;
  stbi_uc* pixels = nullptr;
  if (size > 0 && stbi_info_from_memory(bytes, size, &width, &height, &channels) != 0) {
    if (std::abs(int64_t{width} * height) > mostPixels)
      unsupported("the image is {} by {}, and the limit is 2^28 pixels", width, height);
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
