#include "image.h"

#include <stb/stb_image.h>
#include <stb/stb_image_resize.h>

#include <algorithm>
#include <cmath>

#include "../common/lower_case.h"
#include "text.h"

namespace smalti::cli {
namespace {

constexpr int64_t mostFileBytes = 1000'000'000;
constexpr int64_t mostPixels = int64_t{1} << 27;

/// Rows of pixels, with a byte for each channel.
struct Image {
  int width = 0;
  int height = 0;
  int channels = 0;
  std::vector<uint8_t> bytes;
};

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
      port.type != ElementType::Int8) {
    if (holdsChannels(rank - 3)) return {rank - 3, rank - 2};
    if (holdsChannels(rank - 1)) return {rank - 1, rank - 3};
  }
  invalidInput(
      "{} is an image, and input \"{}\" is {}: an image needs [N,C,H,W] or [N,H,W,C] with C fixed "
      "at 1, 3 or 4, and a type that holds 0..255",
      path, port.name, describe(port));
}

Image decode(const std::string& path, int channels) {
  const std::string file = readFile(path, mostFileBytes);
  if (!file.starts_with("\x89PNG") && !file.starts_with("\xFF\xD8")) {
    invalidInput("{}: it is neither a PNG nor a JPEG image", path);
  }
  const auto* data = reinterpret_cast<const stbi_uc*>(file.data());
  const int size = static_cast<int>(file.size());
  Image image{.channels = channels};
  int stored = 0;
  if (stbi_info_from_memory(data, size, &image.width, &image.height, &stored) != 0 &&
      int64_t{image.width} * image.height > mostPixels) {
    invalidInput("{}: {}x{} is over {} pixels", path, image.width, image.height, mostPixels);
  }
  const std::unique_ptr<stbi_uc, void (*)(void*)> pixels(
      stbi_load_from_memory(data, size, &image.width, &image.height, &stored, channels),
      stbi_image_free);
  if (!pixels) {
    const char* reason = stbi_failure_reason();
    invalidInput("{}: cannot decode the image ({})", path, reason != nullptr ? reason : "damaged");
  }
  image.bytes.assign(pixels.get(), pixels.get() + int64_t{image.width} * image.height * channels);
  return image;
}

/// With `crop`, from the largest centred part that has the new proportions.
Image resize(const Image& image, int width, int height, bool crop) {
  if (width == image.width && height == image.height) return image;
  int partWidth = image.width;
  int partHeight = image.height;
  if (crop) {
    partWidth = std::clamp<int64_t>(int64_t{image.height} * width / height, 1, image.width);
    partHeight = std::clamp<int64_t>(int64_t{image.width} * height / width, 1, image.height);
  }
  const int64_t rowBytes = int64_t{image.width} * image.channels;
  const uint8_t* part = image.bytes.data() + (image.height - partHeight) / 2 * rowBytes +
                        (image.width - partWidth) / 2 * image.channels;
  Image resized{width, height, image.channels};
  resized.bytes.resize(int64_t{width} * height * image.channels);
  if (stbir_resize_uint8(part, partWidth, partHeight, static_cast<int>(rowBytes),
                         resized.bytes.data(), width, height, 0, image.channels) == 0) {
    throw std::bad_alloc();
  }
  return resized;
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

}  // namespace

bool isImage(const std::string& path) {
  const std::string ending = lowerCase(std::filesystem::path(path).extension());
  return ending == ".png" || ending == ".jpg" || ending == ".jpeg";
}

Tensor readImage(const std::string& path, const Port& port, const Arguments& arguments) {
  const Layout layout = layoutOf(port, path);
  const int channels = static_cast<int>(port.shape[layout.channel].sizes.low);
  const bool scaled = nameOf(port.type).find("float") != std::string_view::npos;
  if (!scaled && !(arguments.mean.empty() && arguments.deviation.empty())) {
    invalidInput("--mean and --std are for floats, and input \"{}\" is {}", port.name,
                 describe(port));
  }
  const std::vector<double> mean = perChannel(arguments.mean, 0, channels, "--mean");
  const std::vector<double> deviation = perChannel(arguments.deviation, 1, channels, "--std");

  const Image original = decode(path, channels);
  Shape shape(port.shape.size(), 1);
  shape[layout.row] = original.height;
  shape[layout.row + 1] = original.width;
  for (size_t i = 0; i < shape.size(); ++i) {
    shape[i] = std::clamp(shape[i], port.shape[i].sizes.low, port.shape[i].sizes.high);
  }
  const int64_t height = shape[layout.row];
  const int64_t width = shape[layout.row + 1];
  if (height < 1 || width < 1 || height > mostPixels / width) {
    invalidInput("{}: an image cannot be resized to {}x{}", path, width, height);
  }
  const Image image = resize(original, width, height, arguments.resize == "crop");

  // A fixed batch gets the image in each of its places.
  Tensor tensor(port.type, shape);
  const int64_t pixels = width * height;
  for (int64_t i = 0, elements = tensor.elements(); i < elements; ++i) {
    const bool planar = layout.channel < layout.row;
    const int64_t channel = planar ? i / pixels % channels : i % channels;
    const int64_t pixel = planar ? i % pixels : i / channels % pixels;
    const double value = image.bytes[pixel * channels + channel];
    tensor.set(i, scaled ? (value / 255 - mean[channel]) / deviation[channel] : value);
  }
  return tensor;
}

}  // namespace smalti::cli
