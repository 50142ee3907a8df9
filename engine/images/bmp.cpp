// BMP, for which there is no well-kept library. Every byte of the file is read through `numberAt`.

#include <algorithm>
#include <array>
#include <bit>

#include "engine/images/decoders.h"

namespace smalti::internal::engine {
namespace {

enum Compression : uint32_t { None = 0, Runs8 = 1, Runs4 = 2, Masks = 3, MasksWithAlpha = 6 };

/// Red, green, blue and alpha.
using Channels = std::array<uint32_t, 4>;

class Bitmap {
 public:
  explicit Bitmap(std::string_view file)
      : file_(file), start_(numberAt(10, 4)), headerBytes_(numberAt(14, 4)) {
    const int64_t height =
        isOld() ? numberAt(20, 2) : int64_t{static_cast<int32_t>(numberAt(22, 4))};
    width_ = numberAt(18, isOld() ? 2 : 4);
    height_ = std::abs(height);
    isTopDown_ = height < 0;
    bits_ = static_cast<int>(numberAt(isOld() ? 24 : 28, 2));
    compression_ = headerBytes_ < 20 ? None : numberAt(30, 4);
    if (!isKnown())
      ops::unsupported("it has {} bits a pixel and compression {}", bits_, compression_);
    if (start_ < 14 + headerBytes_) ops::invalidInput("its pixels begin inside its header");
    masks_ = readMasks();
    if (bits_ <= 8) readPalette();
    pixels_ = allocatePixels(ops::ElementType::UInt8, height_, width_, channels());
  }

  ops::Tensor decode() {
    if (compression_ == Runs8 || compression_ == Runs4) {
      decodeRuns();
    } else {
      decodeRows();
    }
    return pixels_;
  }

 private:
  uint32_t numberAt(int64_t offset, int bytes) const {
    if (offset + bytes > std::ssize(file_)) refuseTruncated();
    uint32_t number = 0;
    while (bytes-- > 0) number = number << 8 | static_cast<uint8_t>(file_[offset + bytes]);
    return number;
  }

  /// OS/2's first header has narrower fields.
  bool isOld() const { return headerBytes_ == 12; }
  int channels() const { return masks_[3] != 0 ? 4 : 3; }

  bool isKnown() const {
    switch (compression_) {
      case None: return bits_ == 24 || (bits_ <= 32 && std::has_single_bit<unsigned>(bits_));
      case Runs8: return bits_ == 8;
      case Runs4: return bits_ == 4;
      case Masks:
      case MasksWithAlpha: return bits_ == 16 || bits_ == 32;
      default: return false;
    }
  }

  Channels readMasks() const {
    if (compression_ != Masks && compression_ != MasksWithAlpha)
      return bits_ == 16 ? Channels{0x7C00, 0x3E0, 0x1F} : Channels{0xFF0000, 0xFF00, 0xFF};
    const bool hasAlpha = compression_ == MasksWithAlpha || headerBytes_ >= 56;
    return {numberAt(54, 4), numberAt(58, 4), numberAt(62, 4), hasAlpha ? numberAt(66, 4) : 0};
  }

  /// It lies between the header and the pixels. An index past its end is black.
  void readPalette() {
    const int entryBytes = isOld() ? 3 : 4;
    const int64_t first = 14 + headerBytes_;
    const int64_t entries = std::min<int64_t>((start_ - first) / entryBytes, 1 << bits_);
    if (entries == 0) ops::invalidInput("it has no palette");
    for (int64_t i = 0; i < entries; ++i) palette_[i] = numberAt(first + i * entryBytes, 3);
  }

  /// Of the pixels that are packed from `offset` on.
  uint32_t colourAt(int64_t offset, int64_t position) const {
    const int64_t bit = position * bits_;
    if (bits_ > 8) return numberAt(offset + bit / 8, bits_ / 8);
    return palette_[numberAt(offset + bit / 8, 1) >> (8 - bits_ - bit % 8) & ((1 << bits_) - 1)];
  }

  /// Runs may go past the end of a row, as far as its padding would.
  void set(int64_t row, int64_t column, uint32_t colour) {
    if (row >= height_ || column >= width_) return;
    const int64_t pixel = (isTopDown_ ? row : height_ - 1 - row) * width_ + column;
    for (int k = 0; k < channels(); ++k) {
      const uint64_t level = masks_[k] == 0 ? 0 : uint64_t{colour & masks_[k]} * 255 / masks_[k];
      pixels_.data()[pixel * channels() + k] = static_cast<std::byte>(level);
    }
  }

  void decodeRows() {
    const int64_t rowBytes = (width_ * bits_ + 31) / 32 * 4;
    for (int64_t row = 0; row < height_; ++row) {
      for (int64_t column = 0; column < width_; ++column)
        set(row, column, colourAt(start_ + row * rowBytes, column));
    }
  }

  /// Each two bytes are a count and the pixels to repeat, or zero and a command.
  void decodeRuns() {
    enum Command { EndRow, EndImage, Skip };  // Any other is a count of plain pixels
    for (int64_t i = 0; i < height_ * width_; ++i) set(i / width_, i % width_, palette_[0]);
    for (int64_t offset = start_, row = 0, column = 0; row < height_;) {
      const uint32_t count = numberAt(offset, 1), command = numberAt(offset + 1, 1);
      offset += 2;
      if (count > 0) {
        for (uint32_t i = 0; i < count; ++i)
          set(row, column++, colourAt(offset - 1, i % (8 / bits_)));
      } else if (command == EndRow) {
        ++row;
        column = 0;
      } else if (command == EndImage) {
        return;
      } else if (command == Skip) {
        column += numberAt(offset++, 1);
        row += numberAt(offset++, 1);
      } else {
        for (uint32_t i = 0; i < command; ++i) set(row, column++, colourAt(offset, i));
        offset += (int64_t{command} * bits_ + 15) / 16 * 2;
      }
    }
  }

  std::string_view file_;
  int64_t start_;  ///< Of the pixels
  int64_t headerBytes_;
  int64_t width_;
  int64_t height_;
  bool isTopDown_;
  int bits_;  ///< Of a pixel
  uint32_t compression_;
  Channels masks_{};
  std::array<uint32_t, 256> palette_{};
  ops::Tensor pixels_;
};

}  // namespace

Image decodeBmp(std::string_view file, Depth) { return {Bitmap(file).decode()}; }

}  // namespace smalti::internal::engine
