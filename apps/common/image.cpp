#include "image.h"

#include <smalti/image.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <cmath>
#include <cstring>
#include <fstream>

#include "describe.h"
#include "errors.h"
#include "files.h"
#include "inputs.h"
#include "resample.h"

namespace smalti {
namespace {

namespace fs = std::filesystem;

constexpr int64_t mostFileBytes = 1000'000'000;
constexpr int64_t mostPixels = int64_t{1} << 28;

/// Which of a port's dimensions hold what.
struct Layout {
  size_t channel;
  size_t row;  ///< The column is the next
};

Layout layoutOf(const Port& port, const std::string& path) {
  const size_t rank = port.shape.size();
  const auto holdsChannels = [&](size_t i) {
    const Range& sizes = port.shape[i].sizes;
    return sizes.low == sizes.high && (sizes.low == 1 || sizes.low == 3 || sizes.low == 4);
  };
  if ((rank == 3 || rank == 4) && port.type != ElementType::Bool &&
      port.type != ElementType::Int8 && port.type != ElementType::String) {
    if (holdsChannels(rank - 3)) return {rank - 3, rank - 2};
    if (holdsChannels(rank - 1)) return {rank - 1, rank - 3};
  }
  invalidInput(
      "{} is an image, and input \"{}\" is {}: an image needs [N,C,H,W] or [N,H,W,C] with C fixed "
      "at 1, 3 or 4, and a type that holds 0..255",
      path, port.name, describe(port));
}

/// [height, width, channels], of uint8 or uint16.
Tensor decode(const std::string& path, int channels) {
  const std::string file = readFile(path, mostFileBytes);
  try {
    return decodeImage(std::as_bytes(std::span(file)), channels);
  } catch (const Error& error) {
    throw Error(error.kind(), fmt::format("{}: {}", path, error.what()));
  }
}

/// With `crop`, from the largest centred part that has the new proportions.
Tensor resize(const Tensor& image, int64_t width, int64_t height, bool crop) {
  const int64_t oldHeight = image.shape()[0], oldWidth = image.shape()[1];
  if (width == oldWidth && height == oldHeight) return image;
  int64_t partWidth = oldWidth;
  int64_t partHeight = oldHeight;
  if (crop) {
    partWidth = std::clamp<int64_t>(oldHeight * width / height, 1, oldWidth);
    partHeight = std::clamp<int64_t>(oldWidth * height / width, 1, oldHeight);
  }
  const Rectangle part{(oldWidth - partWidth) / 2, (oldHeight - partHeight) / 2, partWidth,
                       partHeight};
  return resample(image, part, width, height);
}

/// Replaces each level with its entry in `table`, which is [channels, levels], and puts it where
/// the layout says. A fixed batch gets the image in each of its places.
template <class Level, size_t elementBytes>
void lookUp(const Tensor& image, const Tensor& table, bool planar, const Tensor& tensor) {
  const int64_t channels = table.shape()[0], entries = table.shape()[1];
  const int64_t pixels = image.elements() / channels, bytes = pixels * channels * elementBytes;
  const std::span<Level> levels = image.as<Level>();
  const auto* from = static_cast<const std::byte*>(table.data());
  auto* to = static_cast<std::byte*>(tensor.data());
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      const int64_t own = pixel * channels + channel;
      std::memcpy(to + (planar ? channel * pixels + pixel : own) * elementBytes,
                  from + (channel * entries + levels[own]) * elementBytes, elementBytes);
    }
  }
  for (int64_t offset = bytes; offset < tensor.bytes(); offset += bytes)
    std::memcpy(to + offset, to, bytes);
}

template <class Level>
void lookUp(const Tensor& image, const Tensor& table, bool planar, const Tensor& tensor) {
  switch (table.bytes() / table.elements()) {
    case 1: return lookUp<Level, 1>(image, table, planar, tensor);
    case 2: return lookUp<Level, 2>(image, table, planar, tensor);
    case 4: return lookUp<Level, 4>(image, table, planar, tensor);
    default: return lookUp<Level, 8>(image, table, planar, tensor);
  }
}

std::vector<double> perChannel(const std::vector<double>& given, double otherwise, int channels,
                               std::string_view flag) {
  if (given.size() > 1 && std::ssize(given) != channels) {
    invalidInput("{} has {} numbers, and the input has {} channels", flag, given.size(), channels);
  }
  for (const double number : given) {
    if (!std::isfinite(number) || (flag == "--std" && number == 0)) {
      invalidInput("{} cannot be {}", flag, number);
    }
  }
  return given.size() > 1 ? given : std::vector(channels, given.empty() ? otherwise : given[0]);
}

/// Nothing for a pipe, which can be read only once.
std::optional<ImageFormat> formatOf(const std::string& path) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return std::nullopt;
  std::array<char, 32> start{};
  std::ifstream(path, std::ios::binary).read(start.data(), start.size());
  return imageFormatOf(std::as_bytes(std::span(start)));
}

bool hasImageEnding(const std::string& path) {
  constexpr std::array endings{".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp"};
  return std::ranges::count(endings, boost::to_lower_copy(fs::path(path).extension().string())) > 0;
}

}  // namespace

bool isImage(const std::string& path) { return hasImageEnding(path) || formatOf(path); }

bool isImageToRead(const std::string& path) {
  const std::optional<ImageFormat> format = formatOf(path);
  return hasImageEnding(path) || (format && format->decodable);
}

Tensor readImage(const std::string& path, const Port& port, const ImageFlags& flags) {
  const Layout layout = layoutOf(port, path);
  const int channels = static_cast<int>(port.shape[layout.channel].sizes.low);
  const bool scaled = isFloat(port.type);
  if (!scaled && !(flags.mean.empty() && flags.deviation.empty())) {
    invalidInput("--mean and --std are for floats, and input \"{}\" is {}", port.name,
                 describe(port));
  }
  const std::vector<double> mean = perChannel(flags.mean, 0, channels, "--mean");
  const std::vector<double> deviation = perChannel(flags.deviation, 1, channels, "--std");

  const Tensor original = decode(path, channels);
  Shape shape(port.shape.size(), 1);
  shape[layout.row] = original.shape()[0];
  shape[layout.row + 1] = original.shape()[1];
  for (size_t i = 0; i < shape.size(); ++i) {
    shape[i] = std::clamp(shape[i], port.shape[i].sizes.low, port.shape[i].sizes.high);
  }
  const int64_t height = shape[layout.row];
  const int64_t width = shape[layout.row + 1];
  if (height < 1 || width < 1 || height > mostPixels / width) {
    invalidInput("{}: an image cannot be resized to {}x{}", path, width, height);
  }
  const Tensor image = resize(original, width, height, flags.resize == "crop");
  const bool isDeep = image.type() == ElementType::UInt16;
  if (isDeep && port.type == ElementType::Int16) {
    if (const int level = std::ranges::max(image.as<uint16_t>()); level > INT16_MAX)
      invalidInput("{} has the level {}, and input \"{}\" is int16", path, level, port.name);
  }

  const int64_t levels = (isDeep ? UINT16_MAX : UINT8_MAX) + 1;
  Tensor table(port.type, {channels, levels});
  for (int64_t i = 0; i < channels * levels; ++i) {
    const int64_t channel = i / levels, level = i % levels;
    const double share = static_cast<double>(level) / (levels - 1);
    table.set(i, scaled                            ? (share - mean[channel]) / deviation[channel]
                 : port.type == ElementType::UInt8 ? std::round(share * UINT8_MAX)
                                                   : level);
  }
  Tensor tensor(port.type, shape);
  const bool planar = layout.channel < layout.row;
  if (tensor.elements() == 0) return tensor;
  if (isDeep) {
    lookUp<uint16_t>(image, table, planar, tensor);
  } else {
    lookUp<uint8_t>(image, table, planar, tensor);
  }
  return tensor;
}

}  // namespace smalti
