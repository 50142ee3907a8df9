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
#include <webp/decode.h>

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
      {"GIF8", "GIF"},
      {"\0\0\0\x0CjP  "sv, "JPEG 2000"},
      {"\xFF\x4F\xFF\x51", "JPEG 2000"}};
  for (const auto& [signature, format] : signatures) {
    if (bytes.starts_with(signature))
      unsupported("it decodes JPEG, PNG, WebP, BMP, PBM, PGM and PPM, but not {}", format);
  }
}

void checkSize(int64_t width, int64_t height) {
  if (std::abs(width * height) > mostPixels)
    unsupported("the image is {} by {}, and the limit is 2^28 pixels", width, height);
}

/// The samples of a PBM, PGM or PPM file, after its header.
struct NetpbmSamples {
  int kind;  ///< 1 to 3 are those formats as text, and 4 to 6 as bytes
  int width;
  int white;
  re2::StringPiece rest;

  bool isBitmap() const { return kind % 3 == 1; }

  /// Positions are asked for in order. Nothing, if the file is damaged there.
  std::optional<int> at(size_t position) {
    if (kind <= 3) {
      static const RE2 digit(R"((?:\s|#.*\n)*([01]))", RE2::Latin1);
      static const RE2 number(R"((?:\s|#.*\n)*(\d+)\s)", RE2::Latin1);
      uint16_t sample = 0;
      if (!RE2::Consume(&rest, isBitmap() ? digit : number, &sample)) return std::nullopt;
      return sample;
    }
    const size_t bytes = white > 255 ? 2 : 1, column = position % width;
    const size_t first =
        isBitmap() ? position / width * ((width + 7) / 8) + column / 8 : position * bytes;
    if (first + bytes > rest.size()) return std::nullopt;
    int sample = 0;
    for (const uint8_t byte : rest.substr(first, bytes)) sample = sample << 8 | byte;
    return isBitmap() ? sample >> (7 - column % 8) & 1 : sample;
  }
};

/// stb_image 2.27 knows two of the six kinds, misreads 16-bit ones, ignores the value that stands
/// for white, and leaves the pixels of a short file unwritten.
std::optional<Tensor> decodeNetpbm(re2::StringPiece bytes) {
  static const RE2 sizes(R"(P([1-6])(?:\s|#.*\n)+(\d+)(?:\s|#.*\n)+(\d+)(?:\s|#.*\n))",
                         RE2::Latin1);
  static const RE2 range(R"((?:\s|#.*\n)*(\d+)\s)", RE2::Latin1);
  int kind = 0, width = 0, height = 0;
  uint16_t white = 1;
  if (!RE2::Consume(&bytes, sizes, &kind, &width, &height)) return std::nullopt;
  if (kind % 3 != 1 && (!RE2::Consume(&bytes, range, &white) || white == 0)) return std::nullopt;
  checkSize(width, height);
  NetpbmSamples samples{kind, width, white, bytes};
  Tensor image(ElementType::UInt8, {height, width, 3});
  const std::span<uint8_t> levels = image.as<uint8_t>();
  const size_t copies = kind % 3 == 0 ? 1 : 3;
  for (size_t position = 0; position * copies < levels.size(); ++position) {
    const std::optional<int> sample = samples.at(position);
    if (!sample) return std::nullopt;
    const int level = samples.isBitmap() ? 1 - *sample : *sample;  // A bitmap's 1 is black
    std::ranges::fill(levels.subspan(position * copies, copies),
                      std::min((level * 255 + white / 2) / white, 255));
  }
  return image;
}

std::optional<Tensor> decodeWebp(std::string_view file) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(file.data());
  WebPBitstreamFeatures features;
  if (WebPGetFeatures(bytes, file.size(), &features) != VP8_STATUS_OK) return std::nullopt;
  if (features.has_animation != 0) unsupported("it decodes no animated WebP");
  checkSize(features.width, features.height);
  Tensor image(ElementType::UInt8, {features.height, features.width, 3});
  const bool decoded = WebPDecodeRGBInto(bytes, file.size(), image.as<uint8_t>().data(),
                                         image.bytes(), features.width * 3) != nullptr;
  return decoded ? std::optional(image) : std::nullopt;
}

/// stb_image takes zeros for whatever it reads past the end of a file. This notices that.
struct Stream {
  std::string_view rest;
  bool overrun = false;

  static int read(void* stream, char* into, int count) {
    Stream& self = *static_cast<Stream*>(stream);
    self.overrun |= self.rest.empty();
    const int copied = static_cast<int>(self.rest.copy(into, count));
    self.rest.remove_prefix(copied);
    return copied;
  }
  static void skip(void* stream, int count) {
    std::string_view& rest = static_cast<Stream*>(stream)->rest;
    rest.remove_prefix(std::min<size_t>(count, rest.size()));
  }
  static int hasEnded(void* stream) { return static_cast<Stream*>(stream)->rest.empty() ? 1 : 0; }
};

/// JPEG, PNG and BMP.
std::optional<Tensor> decodeWithStb(std::string_view file) {
  int width = 0, height = 0, channels = 0;
  if (stbi_info_from_memory(reinterpret_cast<const stbi_uc*>(file.data()),
                            static_cast<int>(file.size()), &width, &height, &channels) == 0) {
    return std::nullopt;
  }
  checkSize(width, height);
  constexpr stbi_io_callbacks callbacks{Stream::read, Stream::skip, Stream::hasEnded};
  Stream stream{file};
  stbi_uc* pixels = stbi_load_from_callbacks(&callbacks, &stream, &width, &height, &channels, 3);
  const std::shared_ptr<std::byte> owned(reinterpret_cast<std::byte*>(pixels), stbi_image_free);
  if (pixels == nullptr || stream.overrun) return std::nullopt;
  return Tensor(ElementType::UInt8, {height, width, 3}, owned);
}

/// [height, width, 3]. As ONNX specifies, a damaged file gives no pixels.
Tensor decodeRgb(const Tensor& file) {
  if (file.type() != ElementType::UInt8 || file.shape().size() != 1)
    invalidInput("the input cannot be {}{}", nameOf(file.type()), listOf(file.shape()));
  if (file.bytes() > INT_MAX) unsupported("an image file holds at most 2 GB");
  const std::string_view bytes(reinterpret_cast<const char*>(file.data()), file.bytes());
  refuseOtherFormats(bytes);
  const std::optional<Tensor> image = bytes.empty()               ? std::nullopt
                                      : bytes.starts_with('P')    ? decodeNetpbm(bytes)
                                      : bytes.starts_with("RIFF") ? decodeWebp(bytes)
                                                                  : decodeWithStb(bytes);
  return image.value_or(Tensor(ElementType::UInt8, {0, 0, 3}));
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
