// PNG, through libpng. Its error handler may not return, so ours throws.

#include <png.h>

#include "engine/images/decoders.h"

namespace smalti::internal::engine {
namespace {

[[noreturn]] void fail(png_structp, const char* message) { ops::invalidInput("{}", message); }

/// Warnings are about chunks that hold no pixels.
void passOver(png_structp, const char*) {}

void readBytes(png_structp png, uint8_t* into, size_t count) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (rest.size() < count) refuseTruncated();
  rest.remove_prefix(rest.copy(reinterpret_cast<char*>(into), count));
}

struct Reader {
  Reader() = default;
  Reader(const Reader&) = delete;
  ~Reader() { png_destroy_read_struct(&png, &info, nullptr); }

  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, fail, passOver);
  png_infop info = png_create_info_struct(png);
};

}  // namespace

Image decodePng(std::string_view file, Depth depth) {
  const Reader reader;
  const auto& [png, info] = reader;
  if (info == nullptr) throw std::bad_alloc();
  png_set_read_fn(png, &file, readBytes);
  // Text and colour profiles are skipped, and not inflated.
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT,
                              reinterpret_cast<const uint8_t*>("eXIf"), 1);
  png_read_info(png, info);

  png_set_expand(png);  // Palettes, grey of under 8 bits, and a transparent colour
  if (depth == Depth::Bytes) png_set_strip_16(png);
  png_set_swap(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  const int64_t height = png_get_image_height(png, info);
  Image image{allocatePixels(
      png_get_bit_depth(png, info) == 16 ? ops::ElementType::UInt16 : ops::ElementType::UInt8,
      height, png_get_image_width(png, info), png_get_channels(png, info))};
  const size_t rowBytes = png_get_rowbytes(png, info);
  SMALTI_CHECK(height * rowBytes == image.pixels.bytes());
  for (int64_t row = 0; row < passes * height; ++row)
    png_read_row(png, image.pixels.as<uint8_t>().data() + row % height * rowBytes, nullptr);
  png_read_end(png, info);

  uint8_t* exif = nullptr;
  if (png_uint_32 bytes = 0; png_get_eXIf_1(png, info, &bytes, &exif) != 0)
    image.orientation = orientationIn({reinterpret_cast<char*>(exif), bytes});
  return image;
}

}  // namespace smalti::internal::engine
