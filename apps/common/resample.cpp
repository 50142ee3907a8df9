// Each row of the result is made in two steps: a weighted sum of whole rows, which vectorises for
// any number of channels, and then sums along that one row. So the step that gathers pixels meets
// only as many rows as the result has.

#include "resample.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace smalti {
namespace {

constexpr int mostChannels = 4;

/// Mitchell and Netravali's family of cubics, which are zero from 2 on.
double cubic(double x, double b, double c) {
  x = std::abs(x);
  if (x < 1) return ((12 - 9 * b - 6 * c) * x + (12 * b + 6 * c - 18)) * x * x + 6 - 2 * b;
  if (x >= 2) return 0;
  return (((-b - 6 * c) * x + 6 * b + 30 * c) * x - 12 * b - 48 * c) * x + 8 * b + 24 * c;
}

/// One new pixel, as a weighted sum of old ones along an axis.
struct Taps {
  int64_t first;
  std::vector<float> weights;
};

/// The pixel at an edge stands for those beyond it.
Taps tapsOf(int64_t position, int64_t oldSize, int64_t newSize) {
  const double step = static_cast<double>(oldSize) / newSize, stretch = std::max(step, 1.0);
  const double centre = (position + 0.5) * step - 0.5;
  const auto [b, c] = newSize > oldSize ? std::pair(0.0, 0.5) : std::pair(1.0 / 3, 1.0 / 3);
  const auto from = static_cast<int64_t>(std::ceil(centre - 2 * stretch));
  const auto to = static_cast<int64_t>(std::floor(centre + 2 * stretch));
  const int64_t first = std::max<int64_t>(from, 0), last = std::min(to, oldSize - 1);
  Taps taps{first, std::vector<float>(last - first + 1)};
  double sum = 0;
  for (int64_t k = from; k <= to; ++k) {
    const double weight = cubic((k - centre) / stretch, b, c);
    taps.weights[std::clamp(k, first, last) - first] += weight;
    sum += weight;
  }
  for (float& weight : taps.weights) weight /= sum;
  return taps;
}

template <class Level>
void addRow(float* __restrict sums, const Level* __restrict levels, float weight, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sums[i] += weight * levels[i];
}

template <class Level>
void resampleInto(const Tensor& result, const Tensor& image, const Rectangle& part) {
  const int64_t height = result.shape()[0], width = result.shape()[1], channels = image.shape()[2];
  const int64_t stride = image.shape()[1] * channels;
  const Level* corner = image.as<Level>().data() + part.top * stride + part.left * channels;
  std::vector<Taps> columns;
  for (int64_t x = 0; x < width; ++x) columns.push_back(tapsOf(x, part.width, width));

  // Every pixel is summed as if it had four channels, which is one vector.
  std::vector<float> row(part.width * channels + mostChannels);
  Level* next = result.as<Level>().data();
  for (int64_t y = 0; y < height; ++y) {
    const Taps rows = tapsOf(y, part.height, height);
    std::ranges::fill(row, 0);
    for (int64_t source = rows.first; const float weight : rows.weights)
      addRow(row.data(), corner + source++ * stride, weight, part.width * channels);
    for (const Taps& taps : columns) {
      using Pixel [[gnu::vector_size(mostChannels * sizeof(float)), gnu::aligned(4)]] = float;
      Pixel sum{};
      for (const float* pixel = &row[taps.first * channels]; const float weight : taps.weights) {
        sum += weight * *reinterpret_cast<const Pixel*>(pixel);
        pixel += channels;
      }
      constexpr float white = std::numeric_limits<Level>::max();
      for (int64_t k = 0; k < channels; ++k) *next++ = std::clamp(sum[k] + 0.5F, 0.0F, white);
    }
  }
}

}  // namespace

Tensor resample(const Tensor& image, const Rectangle& part, int64_t width, int64_t height) {
  Tensor result(image.type(), {height, width, image.shape()[2]});
  if (image.type() == ElementType::UInt8) {
    resampleInto<uint8_t>(result, image, part);
  } else {
    resampleInto<uint16_t>(result, image, part);
  }
  return result;
}

}  // namespace smalti
