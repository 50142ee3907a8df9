// Depthwise convolutions. A tile is a vector of channels at several neighbouring pixels of a line.
// The taps along that line make one statement, so an input that several pixels read is loaded once.

#include <algorithm>

#include "codegen/cpu/templates/conv.h"
#include "codegen/cpu/templates/patch.h"
#include "ops/expr_walk.h"

namespace smalti::codegen::cpu {
namespace {

/// Of each pixel in a Patch: enough to use whole cache lines, and few enough to keep it small.
constexpr int64_t mostStagedBytes = 256;
constexpr int64_t mostTilePixels = 8;
constexpr int64_t mostUnrolledTaps = 7;

/// The number of pixels that wastes least of a line, counting those that a tile loads beside them.
int64_t tilePixels(int64_t width) {
  int64_t best = 1;
  const auto cost = [&](int64_t pixels) { return divideUp(width, pixels) * (pixels + 2); };
  for (int64_t pixels = 2; pixels <= std::min(width, mostTilePixels); ++pixels) {
    if (cost(pixels) <= cost(best)) best = pixels;
  }
  return best;
}

class DepthwiseConv {
 public:
  explicit DepthwiseConv(const Problem& problem)
      : problem_(problem),
        conv_(std::get<Conv>(problem.kernel.anchor)),
        type_(problem.kernel.result.type()),
        lanes_(std::min(lanesOf(problem.target, type_), conv_.groups)),
        vectors_(divideUp(conv_.groups, lanes_)),
        pixelAxes_(pixelAxesOf(conv_)),
        b_(problem.kernel, "depthwise_conv") {
    for (const Window& window : conv_.windows) taps_.push_back(window.tap);
    // A copy pays for itself where each input is read many times, or most tiles meet an edge.
    const Window& last = conv_.windows.back();
    inPlace_ = isTrue(last.tap.extent() <= 3 * last.stride) &&
               sizeOf({last.output}, problem.sizes) > 2 * mostTilePixels &&
               conv_.input.op() == Op::Load && isTrue(conv_.input.mask()) &&
               strideOf(conv_.input.operand(0), conv_.channel) == 1;
  }

  Program write() {
    const Block block = blockSize();
    const Expr lineCount = pixelAxes_[0].extent();
    const Exprs task = b_.tasks({conv_.batch.extent(), ceilDivide(lineCount, block.rows),
                                 divideUp(vectors_, block.columns)});
    image_ = Point().with(conv_.batch, task[0]).with(conv_.groupChannel, 0);
    const Share lines(lineCount, block.rows, task[1]);
    const Share vectors(vectors_, block.columns, task[2]);
    firstLine_ = lines.first;
    firstVector_ = vectors.first;
    if (!inPlace_) {
      patch_.emplace(problem_, block.rows, block.columns * lanes_, false);
      patch_->fill(b_, image_, lines, {conv_.groups, block.columns * lanes_, task[2]});
    }
    if (isPackable(problem_.kernel, conv_.weight)) packWeights();

    Shape band = extentsOf(pixelAxes_);
    band[0] = lines.count;
    const Expr width = band.back();
    band.pop_back();
    const int64_t widest = band.empty() ? block.rows : mostOf(width, problem_.sizes);
    const auto [i, j] = b_.arange(tilePixels(widest), lanes_);

    const auto convolveTile = [&](const Expr& line, const Expr& tile) {
      Exprs pixel = unflatten(line, band);
      pixel.push_back(rowOf(tile, i, width));
      pixel[0] = pixel[0] + lines.first;
      const Expr interior = inPlace_ ? isInterior(pixel.back(), i) : boolean(true);
      for (const bool edge : {false, true}) {
        b_.when(edge ? !interior : interior, [&] {
          b_.loop(vectors.count, [&](const Expr& vector) {
            convolve(pixel, vectors.first + vector, b_.tile({i, j}, type_), edge);
          });
        });
      }
    };
    b_.loop(product(band), [&](const Expr& line) {
      b_.loop(ceilDivide(width, i.extent()), [&](const Expr& tile) { convolveTile(line, tile); });
    });
    return b_.finish(problem_.sizes);
  }

 private:
  Block blockSize() const {
    const auto& [kernel, target, sizes] = problem_;
    const int64_t taps = sizeOf(taps_, sizes);
    const int64_t vectorBytes = lanes_ * bytesOf(type_);
    // In place, a task takes as many channels as leave their weights in the first-level cache.
    const int64_t most = std::clamp<int64_t>(
        (inPlace_ ? target.level1Bytes / 4 / taps : mostStagedBytes) / vectorBytes, 1, vectors_);
    const auto patchBytes = [&](int64_t lines) {
      return Patch(problem_, lines, lanes_, false).bytes();
    };
    const int64_t lineBytes = patchBytes(2) - patchBytes(1);
    const int64_t linePixels = sizeOf({pixelAxes_.begin() + 1, pixelAxes_.end()}, sizes);
    const Side lines{sizeOf({pixelAxes_[0]}, sizes), roomFor(target, 2 * lineBytes * most),
                     4.0 * linePixels};
    const Side vectors{vectors_, most, (patchBytes(1) - lineBytes) * cyclesPerFarByte};
    return chooseBlock(target, sizeOf({conv_.batch}, sizes), lines, vectors,
                       linePixels * taps / 2.0 + lineBytes * cyclesPerFarByte);
  }

  void packWeights() {
    Exprs axes{b_.newAxis(vectors_)};
    axes.insert(axes.end(), taps_.begin(), taps_.end());
    axes.push_back(b_.newAxis(lanes_));
    const Point point =
        Point().with(conv_.groupChannel, 0).at({conv_.feature}, axes[0] * lanes_ + axes.back());
    weights_ = b_.pack(type_, axes, orZero(point, conv_.weight));
  }

  static Expr inputOf(const Window& window, const Expr& output, const Expr& tap) {
    return output * window.stride + tap * window.dilation - window.padding;
  }

  static Expr isInside(const Window& window, const Expr& input) {
    return (input >= 0) & (input < window.input.extent());
  }

  /// Whether a tile reads no padding along the last window.
  Expr isInterior(const Expr& output, const Expr& i) const {
    const Window& window = conv_.windows.back();
    const Expr first = inputOf(window, substitute(output, {i}, {0}), 0);
    const Expr last =
        inputOf(window, substitute(output, {i}, {i.extent() - 1}), window.tap.extent() - 1);
    return (first >= 0) & (last < window.input.extent());
  }

  /// `tap` gives the pixel, the feature and every tap.
  Expr readInput(Point tap, bool edge) const {
    if (!inPlace_) {
      Exprs pixel;
      Expr offset = tap(conv_.feature) - firstVector_ * lanes_;
      for (size_t d = 0; d < taps_.size(); ++d) {
        pixel.push_back(tap(pixelAxes_[d]) - (d == 0 ? firstLine_ : 0));
        offset = offset + tap(taps_[d]) * patch_->tapStride(d);
      }
      return b_.load(patch_->buffer(), patch_->offsetOf(pixel) + offset);
    }
    for (const Window& window : conv_.windows) {
      tap = tap.with(window.input, tap(inputOf(window, window.output, window.tap)));
    }
    if (edge) tap.valid = tap.valid & isInside(conv_.windows.back(), tap.to.back());
    return tap.with(conv_.channel, tap(conv_.feature))(conv_.input);
  }

  void convolve(const Exprs& pixel, const Expr& vector, const Expr& sums, bool edge) {
    const Expr& j = sums.operand(1);
    Point point = inTiles(image_, {conv_.feature}, vector * lanes_ + j, lanes_);
    for (size_t d = 0; d < pixel.size(); ++d) point = point.with(pixelAxes_[d], pixel[d]);
    const auto addTap = [&](const Point& tap, const Expr& sum) {
      const Expr packed =
          vector * product(extentsOf(taps_)) + tap(flatten(taps_, extentsOf(taps_)));
      const Expr w = weights_ ? b_.load(*weights_, packed * lanes_ + j) : tap(conv_.weight);
      return isFloat(type_) ? multiplyAdd(readInput(tap, edge), w, sum)
                            : sum + readInput(tap, edge) * w;
    };
    const Exprs outerTaps(taps_.begin(), taps_.end() - 1);
    const int64_t length = *taps_.back().extent().integer();
    const int64_t unrolled = length <= mostUnrolledTaps ? length : 1;

    b_.assign(sums, point(conv_.bias));
    b_.loop(product(extentsOf(outerTaps)), [&](const Expr& outer) {
      const Point row = point.within(outerTaps, outer);
      Expr inside = boolean(true);
      for (size_t d = 0; inPlace_ && d < outerTaps.size(); ++d) {
        const Window& window = conv_.windows[d];
        inside = inside & isInside(window, row(inputOf(window, window.output, window.tap)));
      }
      b_.when(inside, [&] {
        b_.loop(length / unrolled, [&](const Expr& first) {
          Expr sum = sums;
          for (int64_t tap = 0; tap < unrolled; ++tap) {
            sum = addTap(row.with(taps_.back(), first + tap), sum);
          }
          b_.assign(sums, sum);
        });
      });
    });
    storeTile(b_, problem_.kernel, point, sums);
  }

  const Problem& problem_;
  const Conv& conv_;
  ElementType type_;
  int64_t lanes_;
  int64_t vectors_;
  Exprs pixelAxes_;
  Exprs taps_;
  bool inPlace_;  ///< The input is read where it lies, and not from a Patch
  Builder b_;

  Point image_;
  Expr firstLine_;
  Expr firstVector_;
  std::optional<Patch> patch_;
  std::optional<int> weights_;  ///< Packed as [vector][taps][lane]
};

}  // namespace

Program depthwiseConv(const Problem& problem) { return DepthwiseConv(problem).write(); }

}  // namespace smalti::codegen::cpu
