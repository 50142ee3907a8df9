// JPEG, through libjpeg-turbo. Its error handlers may not return, so ours throw.

#include <cstdio>  // jpeglib.h needs it first

#include <jerror.h>
#include <jpeglib.h>

#include <array>

#include "engine/images/decoders.h"

namespace smalti::internal::engine {
namespace {

/// Each scan of a progressive file visits every pixel, and takes a few bytes. Encoders write ten.
constexpr int mostScans = 100;

[[noreturn]] void fail(j_common_ptr jpeg) {
  const int code = jpeg->err->msg_code;
  if (code == JWRN_JPEG_EOF) refuseTruncated();
  std::array<char, JMSG_LENGTH_MAX> message{};
  jpeg->err->format_message(jpeg, message.data());
  if (code == JERR_BAD_PRECISION || code == JERR_SOF_UNSUPPORTED)
    ops::unsupported("{}", message.data());
  ops::invalidInput("{}", message.data());
}

/// After most warnings libjpeg makes pixels up. These few are cameras' quirks that lose none.
void report(j_common_ptr jpeg, int level) {
  const int code = jpeg->err->msg_code;
  const bool isHarmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR ||
                          code == JWRN_ADOBE_XFORM || code == JWRN_NOT_SEQUENTIAL;
  if (level < 0 && !isHarmless) fail(jpeg);
}

void limitScans(j_common_ptr jpeg) {
  if (reinterpret_cast<j_decompress_ptr>(jpeg)->input_scan_number > mostScans)
    ops::unsupported("it has over {} scans", mostScans);
}

int orientationOf(const jpeg_decompress_struct& jpeg) {
  for (auto* marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view block(reinterpret_cast<char*>(marker->data), marker->data_length);
    if (block.starts_with(exifPrefix)) return orientationIn(block);
  }
  return 1;
}

/// Files hold CMYK as Photoshop writes it, with 255 for no ink.
ops::Tensor rgbOf(const ops::Tensor& cmyk) {
  ops::Tensor rgb(cmyk.type(), {cmyk.shape()[0], cmyk.shape()[1], 3});
  const std::span<uint8_t> inks = cmyk.as<uint8_t>();
  uint8_t* level = rgb.as<uint8_t>().data();
  for (size_t pixel = 0; pixel < inks.size(); pixel += 4) {
    for (int k = 0; k < 3; ++k) *level++ = (inks[pixel + k] * inks[pixel + 3] + 127) / 255;
  }
  return rgb;
}

}  // namespace

Image decodeJpeg(std::string_view file, Depth) {
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{.progress_monitor = limitScans};
  jpeg_decompress_struct jpeg{.err = jpeg_std_error(&errors)};
  errors.error_exit = fail;
  errors.emit_message = report;
  const std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> owner(
      &jpeg, jpeg_destroy_decompress);
  jpeg_create_decompress(&jpeg);
  jpeg.progress = &progress;
  jpeg_mem_src(&jpeg, reinterpret_cast<const uint8_t*>(file.data()), file.size());
  jpeg_save_markers(&jpeg, JPEG_APP0 + 1, UINT16_MAX);
  jpeg_read_header(&jpeg, TRUE);
  if (jpeg.out_color_space == JCS_UNKNOWN)
    ops::unsupported("it has {} channels", jpeg.num_components);

  Image image{allocatePixels(ops::ElementType::UInt8, jpeg.image_height, jpeg.image_width,
                             jpeg.num_components),
              orientationOf(jpeg)};
  const int64_t rowBytes = image.pixels.bytes() / jpeg.image_height;
  jpeg_start_decompress(&jpeg);
  while (jpeg.output_scanline < jpeg.output_height) {
    uint8_t* row = image.pixels.as<uint8_t>().data() + jpeg.output_scanline * rowBytes;
    jpeg_read_scanlines(&jpeg, &row, 1);
  }
  jpeg_finish_decompress(&jpeg);
  if (jpeg.out_color_space == JCS_CMYK) image.pixels = rgbOf(image.pixels);
  return image;
}

}  // namespace smalti::internal::engine
