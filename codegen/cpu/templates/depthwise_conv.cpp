// Depthwise convolutions. A tile is a vector of channels at several neighbouring pixels of a line.
// The taps along that line make one statement, so an input that several pixels read is loaded once.

#include <algorithm>

#include "codegen/cpu/templates/conv.h"
#include "codegen/cpu/templates/patch.h"
#include "ops/error.h"

namespace smalti::codegen::cpu {
namespace {

/// A task's channels: enough to use whole cache lines, and few enough to keep its patch small.
constexpr int64_t mostChannelBytes = 256;
constexpr int64_t mostUnrolledTaps = 7;

/// The number of pixels that wastes least of a line, counting those that a tile loads beside them.
int64_t tilePixels(int64_t width, int64_t most) {
  int64_t best = 1;
  const auto cost = [&](int64_t pixels) { return divideUp(width, pixels) * (pixels + 2); };
  for (int64_t pixels = 2; pixels <= std::min(width, most); ++pixels) {
    if (cost(pixels) <= cost(best)) best = pixels;
  }
  return best;
}

}  // namespace

Program depthwiseConv(const Problem& problem) {
  const auto& [kernel, target, sizes] = problem;
  const Conv& conv = std::get<Conv>(kernel.anchor);
  const ElementType type = kernel.result.type();
  const int64_t lanes = std::min(lanesOf(target, type), conv.groups);
  const int64_t vectors = divideUp(conv.groups, lanes);
  const Exprs pixelAxes = pixelAxesOf(conv);
  const Expr lineCount = pixelAxes[0].extent();
  Exprs taps;
  for (const Window& window : conv.windows) taps.push_back(window.tap);
  const Expr lastTap = taps.back();
  const Exprs outerTaps(taps.begin(), taps.end() - 1);

  const int64_t mostVectors = std::max<int64_t>(mostChannelBytes / (lanes * bytesOf(type)), 1);
  const auto patchBytes = [&](int64_t lines) {
    return Patch(problem, lines, lanes, false).bytes();
  };
  const int64_t lineBytes = patchBytes(2) - patchBytes(1);
  const int64_t linePixels = sizeOf({pixelAxes.begin() + 1, pixelAxes.end()}, sizes);
  const Block block = chooseBlock(
      target, sizeOf({conv.batch}, sizes),
      {evaluate(lineCount, sizes), roomFor(target, 2 * lineBytes * std::min(vectors, mostVectors)),
       4.0 * linePixels},
      {vectors, mostVectors, (patchBytes(1) - lineBytes) * cyclesPerFarByte},
      linePixels * sizeOf(taps, sizes) / 2.0 + lineBytes * cyclesPerFarByte);

  Builder b(kernel, "depthwise_conv");
  const Exprs task = b.tasks(
      {conv.batch.extent(), ceilDivide(lineCount, block.rows), divideUp(vectors, block.columns)});
  const Point image = Point().with(conv.batch, task[0]).with(conv.groupChannel, 0);
  const Share lines(lineCount, block.rows, task[1]);
  const Share channels(conv.groups, block.columns * lanes, task[2]);
  Patch patch(problem, block.rows, block.columns * lanes, false);
  patch.fill(b, image, lines, channels);

  std::function<Expr(const Point& point, const Expr& vector, const Expr& j)> weight =
      [&](const Point& point, const Expr&, const Expr&) { return point(conv.weight); };
  if (isPackable(kernel, conv.weight)) {
    Exprs axes{b.newAxis(vectors)};
    axes.insert(axes.end(), taps.begin(), taps.end());
    axes.push_back(b.newAxis(lanes));
    const Point point = Point().with(conv.groupChannel, 0);
    const int packed = b.pack(
        type, axes, orZero(point.at({conv.feature}, axes[0] * lanes + axes.back()), conv.weight));
    weight = [&, packed](const Point& at, const Expr& vector, const Expr& j) {
      const Expr tap = at(flatten(taps, extentsOf(taps)));
      return b.load(packed, (vector * product(extentsOf(taps)) + tap) * lanes + j);
    };
  }

  Shape band = extentsOf(pixelAxes);
  band[0] = lines.count;
  const Expr width = band.back();
  band.pop_back();
  const int64_t widest = band.empty() ? block.rows : evaluate(width, sizes);
  const auto [i, j] = b.arange(tilePixels(widest, 8), lanes);

  const auto convolve = [&](Exprs pixel, const Expr& localVector) {
    const Expr vector = channels.first / lanes + localVector;
    Point point = inTiles(image, {conv.feature}, vector * lanes + j, lanes);
    const Expr corner = patch.offsetOf(pixel) + localVector * lanes + j;
    const Expr sums = b.tile({i, j}, type);
    b.assign(sums, point(conv.bias));
    const auto addTap = [&](const Point& tap, const Expr& sum) {
      Expr offset = corner;
      for (size_t d = 0; d < taps.size(); ++d) offset = offset + tap(taps[d]) * patch.tapStride(d);
      const Expr x = b.load(patch.buffer(), offset);
      const Expr w = weight(tap, vector, j);
      return isFloat(type) ? multiplyAdd(x, w, sum) : sum + x * w;
    };
    const int64_t length = *lastTap.extent().integer();
    const int64_t unrolled = length <= mostUnrolledTaps ? length : 1;
    b.loop(product(extentsOf(outerTaps)), [&](const Expr& outer) {
      b.loop(length / unrolled, [&](const Expr& first) {
        Expr sum = sums;
        for (int64_t tap = 0; tap < unrolled; ++tap) {
          sum = addTap(point.within(outerTaps, outer).with(lastTap, first + tap), sum);
        }
        b.assign(sums, sum);
      });
    });
    pixel[0] = pixel[0] + lines.first;
    for (size_t d = 0; d < pixel.size(); ++d) point = point.with(pixelAxes[d], pixel[d]);
    storeTile(b, kernel, point, sums);
  };

  b.loop(product(band), [&](const Expr& line) {
    b.loop(ceilDivide(width, i.extent()), [&](const Expr& tile) {
      Exprs pixel = unflatten(line, band);
      pixel.push_back(rowOf(tile, i, width));
      b.loop(ceilDivide(channels.count, lanes),
             [&](const Expr& vector) { convolve(pixel, vector); });
    });
  });
  return b.finish(sizes);
}

}  // namespace smalti::codegen::cpu
