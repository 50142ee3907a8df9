// Depthwise convolutions. A tile is a vector of channels at several neighbouring pixels of a line.
// The taps along that line make one statement, so an input that several pixels read is loaded once.
//
// The kernel may hold the rest of an inverted residual's wide part. After a matmul, a task computes
// its input instead of copying it. Before a pooling, a task takes whole planes, and sums them while
// they are in its cache.

#include <algorithm>

#include "codegen/templates/common/traversal.h"
#include "codegen/templates/cpu/conv/conv.h"
#include "codegen/templates/cpu/conv/expansion.h"
#include "codegen/templates/cpu/conv/padding.h"
#include "codegen/templates/cpu/conv/patch.h"

namespace smalti::internal::codegen::cpu {
namespace {

/// Of each pixel in a Patch: enough to use whole cache lines, and few enough to keep it small.
constexpr int64_t mostStagedBytes = 256;
constexpr int64_t mostTilePixels = 8;
constexpr int64_t mostUnrolledTaps = 7;
constexpr int64_t pooledTogether = 7;
/// Of the input, for a task to hold whole planes.
constexpr int64_t mostPooledPixels = 1024;
constexpr int64_t typicalLines = 56;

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
  DepthwiseConv(const Problem& problem, const Neighbours& neighbours)
      : problem_(problem),
        conv_(std::get<Conv>(problem.stage.anchor)),
        type_(problem.stage.result.type()),
        lanes_(std::min(lanesOf(problem.target, type_), conv_.groups)),
        vectors_(divideUp(conv_.groups, lanes_)),
        pixelAxes_(pixelAxesOf(conv_)),
        pooling_(neighbours.pooling),
        b_(problem.stage, "depthwise_conv") {
    for (const Window& window : conv_.windows) taps_.push_back(window.tap);
    if (neighbours.producer) expansion_.emplace(problem, *neighbours.producer);
    // A copy pays for itself where each input is read many times, or most tiles meet an edge.
    const Window& last = conv_.windows.back();
    inPlace_ = !expansion_ && isTrue(last.tap.extent() <= 3 * last.stride) &&
               sizeOf({last.output}, problem.sizes) > 2 * mostTilePixels &&
               conv_.input.op() == Op::Load && isTrue(conv_.input.mask()) &&
               strideOf(conv_.input.operand(0), conv_.channel) == 1;
    // Unrolled taps share loads, and so take half the time.
    skipsPadding_ =
        !inPlace_ && !expansion_ && isFloat(type_) && isPackable(problem.stage, conv_.weight) &&
        tapsInside(conv_.windows, problem.sizes) <= mostTapsLeft / (unrollsTaps() ? 2 : 1);
  }

  Program write() {
    const Block block = expansion_ ? expandedBlockSize() : blockSize();
    const Expr lineCount = pixelAxes_[0].extent();
    // A pooling needs whole planes.
    const Cut down(b_, problem_, lineCount, block.rows);
    const Exprs task = b_.tasks(
        {conv_.batch.extent(), pooling_ ? 1 : down.blocks, divideUp(vectors_, block.columns)});
    image_ = Point().with(conv_.batch, task[0]).with(conv_.groupChannel, 0);
    const Share lines = pooling_ ? Share(0, lineCount) : down[task[1]];
    const Share vectors(vectors_, block.columns, task[2]);
    firstLine_ = lines.first;
    firstVector_ = vectors.first;
    if (isPackable(problem_.stage, conv_.weight)) packWeights();

    Shape band = extentsOf(pixelAxes_);
    band[0] = lines.count;
    const Expr width = band.back();
    band.pop_back();
    const int64_t widest = band.empty() ? block.rows : mostOf(width, problem_.sizes);
    const bool isLong = !width.integer() && widest > 2 * mostTilePixels;
    const int64_t pixels = isLong ? mostTilePixels : tilePixels(widest);

    if (!inPlace_)
      patch_.emplace(problem_, block.rows, block.columns * lanes_,
                     PatchShape{.wholeLines = expansion_.has_value()});
    if (expansion_) {
      const int64_t width = expansion_->panelChannels();
      expansion_->fill(b_, *patch_, task[0], lines,
                       {divideUp(conv_.groups, width), block.columns * lanes_ / width, task[2]});
    } else if (!inPlace_) {
      if (skipsPadding_) chooseMargins(vectors, pixels);
      patch_->fill(b_, image_, lines, {conv_.groups, block.columns * lanes_, task[2]}, margins_);
    }

    // Only in a line that is known to hold a whole tile are the pixels known to be neighbours.
    const auto convolveLines = [&](int64_t length, bool holdsTile) {
      const auto [i, j] = b_.arange(length, lanes_);
      b_.loop(product(band), [&](const Expr& line) {
        b_.loop(ceilDivide(width, length), [&](const Expr& tile) {
          Exprs pixel = unflatten(line, band);
          pixel.push_back(holdsTile && knownMultiple(width) % length != 0
                              ? maximum(minimum(tile * length, width - length), 0) + i
                              : rowOf(tile, i, width));
          pixel[0] = pixel[0] + lines.first;
          convolveTile(pixel, vectors, i, j);
        });
      });
    };
    const Expr holdsTile = boolean(knownMultiple(width) % pixels == 0) | (width >= pixels);
    b_.when(holdsTile, [&] { convolveLines(pixels, true); });
    // Far below its bucket's limit, so short a line is too rare to be worth much code.
    b_.when(!holdsTile, [&] { convolveLines(widest > 4 * pixels ? 1 : pixels, false); });
    if (pooling_) b_.loop(vectors.count, [&](const Expr& vector) { pool(vectors.first + vector); });
    return b_.finish(problem_.sizes);
  }

  Block blockSize() const {
    const auto& [stage, target, sizes] = problem_;
    const int64_t taps = sizeOf(taps_, sizes);
    const int64_t vectorBytes = lanes_ * bytesOf(type_);
    // In place, a task takes as many channels as leave their weights in the first-level cache.
    const int64_t most = std::clamp<int64_t>(
        (inPlace_ ? target.level1Bytes / 4 / taps : mostStagedBytes) / vectorBytes, 1, vectors_);
    const auto patchBytes = [&](int64_t lines) { return Patch(problem_, lines, lanes_).bytes(); };
    const int64_t lineBytes = patchBytes(2) - patchBytes(1);
    const int64_t linePixels = sizeOf({pixelAxes_.begin() + 1, pixelAxes_.end()}, sizes);
    const Side vectors{vectors_, most, (patchBytes(1) - lineBytes) * cyclesPerFarByte};
    // Taps that are not unrolled share no loads.
    const double cyclesPerTap =
        (unrollsTaps() ? 0.5 : 1) * (skipsPadding_ ? tapsInside(conv_.windows, sizes) : 1);
    return blockOf(roomFor(target, 2 * lineBytes * most), 4.0 * linePixels, vectors,
                   linePixels * taps * cyclesPerTap + lineBytes * cyclesPerFarByte);
  }

 private:
  bool unrollsTaps() const { return !skipsPadding_ && lengthOf(taps_.back()) <= mostUnrolledTaps; }

  /// A tile skips the taps at which all its pixels read padding, so the patch needs only as much of
  /// that as the rest of a tile reads when one of its `pixels` is inside.
  void chooseMargins(const Share& vectors, int64_t pixels) {
    const Expr weights = countOf(taps_) * lanes_;
    margins_ =
        marginsFor(b_, problem_, *weights_, vectors.first * weights, vectors.count * weights);
    margins_.back() = margins_.back() + (pixels - 1) * conv_.windows.back().stride;
  }

  /// Each band computes again the lines that it shares with the next.
  Block expandedBlockSize() const {
    const auto& [stage, target, sizes] = problem_;
    const Window& down = conv_.windows[0];
    const int64_t width = expansion_->panelChannels();
    const int64_t lineBytes = Patch(problem_, 2, width, {.wholeLines = true}).bytes() -
                              Patch(problem_, 1, width, {.wholeLines = true}).bytes();
    // Lines come before channels in the cache.
    const int64_t most =
        std::clamp<int64_t>(mostStagedBytes / bytesOf(type_) / width, 1,
                            roomFor(target, 3 * lineBytes * sizeOf({down.output}, sizes) / 2));
    const int64_t sharedLines = std::max<int64_t>(mostOf(spanOf(down, 1), sizes) - down.stride, 0);
    const Side panels{divideUp(conv_.groups, width), most,
                      sharedLines * expansion_->cyclesPerLine() + expansion_->cyclesPerPanel()};
    const double convolving =
        sizeOf({pixelAxes_[1]}, sizes) * sizeOf(taps_, sizes) * 0.5 * width / lanes_;
    Block block = blockOf(roomFor(target, 3 * lineBytes * most / 2),
                          expansion_->cyclesPerFetchedLine() * down.stride, panels,
                          convolving + down.stride * expansion_->cyclesPerLine());
    block.columns *= width / lanes_;
    return block;
  }

  Block blockOf(int64_t mostLines, double cyclesPerLine, const Side& channels,
                double cyclesPerCell) const {
    const int64_t images = sizeOf({conv_.batch}, problem_.sizes);
    const int64_t lines = sizeOf({pixelAxes_[0]}, problem_.sizes);
    if (!pooling_ && !pixelAxes_[0].extent().integer()) {
      // The channels of a task are part of the code, so every bucket takes the same.
      const int64_t slices = divideUp(channels.units, channels.mostPerTask);
      const int64_t each = divideUp(channels.units, slices);
      Block block = chooseBlock(problem_.target, images, {lines, mostLines, cyclesPerLine},
                                {slices, 1, each * channels.cyclesPerUnit}, each * cyclesPerCell);
      block.columns = each;
      return block;
    }
    if (!pooling_) {
      return chooseBlock(problem_.target, images, {lines, mostLines, cyclesPerLine}, channels,
                         cyclesPerCell);
    }
    Block block = chooseBlock(problem_.target, images, {1, 1, lines * cyclesPerLine}, channels,
                              lines * cyclesPerCell);
    block.rows = lines;
    return block;
  }

  /// Reads back a vector of channels of the output that holds what is pooled.
  void pool(const Expr& vector) {
    const Output& source =
        *std::ranges::find(problem_.stage.outputs, pooling_->element, &Output::value);
    b_.keepInOrder(source.buffer);
    const auto [i, j] = b_.arange(pooledTogether, lanes_);
    const Point channels = inTiles(image_, {conv_.feature}, vector * lanes_ + j, lanes_);
    const Expr sums = b_.tile({i, j}, cast(0, type_));
    sweep(b_, countOf(pixelAxes_), i, [&](const Expr& pixel, const Expr& exists) {
      const Point point = channels.within(pixelAxes_, pixel);
      b_.assign(sums, sums + b_.load(source.buffer, point(source.offset), point.valid & exists));
    });
    const Expr total = b_.reduce(Combiner::Sum, sums, {i});
    for (const Output& output : pooling_->outputs)
      storeOutput(b_, output, channels.with(pooling_->column, 0).with(pooling_->result, total));
  }

  /// In place, the last vector of channels overlaps the one before, so that none needs a mask. With
  /// masks, images that outgrow the cache take twice as long on Zen 5. Two tasks may then store
  /// the same bits to an element.
  Point atVector(const Point& point, const Expr& vector, const Expr& lane) const {
    if (!inPlace_ || conv_.groups % lanes_ == 0)
      return inTiles(point, {conv_.feature}, vector * lanes_ + lane, lanes_);
    return point.within({conv_.feature}, minimum(vector * lanes_, conv_.groups - lanes_) + lane);
  }

  void packWeights() {
    const Exprs axes = joined({{b_.newAxis(vectors_)}, taps_, {b_.newAxis(lanes_)}});
    const Point point = atVector(Point().with(conv_.groupChannel, 0), axes[0], axes.back());
    weights_ = b_.pack(type_, axes, orZero(point, conv_.weight));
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

  void convolveTile(const Exprs& pixel, const Share& vectors, const Expr& i, const Expr& j) {
    const Expr interior = inPlace_ ? isInterior(pixel.back(), i) : boolean(true);
    for (const bool edge : {false, true}) {
      b_.when(edge ? !interior : interior, [&] {
        b_.loop(vectors.count, [&](const Expr& vector) {
          convolve(pixel, vectors.first + vector, b_.tile({i, j}, type_), edge);
        });
      });
    }
  }

  void convolve(const Exprs& pixel, const Expr& vector, const Expr& sums, bool edge) {
    const Expr& j = sums.operand(1);
    Point point = atVector(image_, vector, j);
    for (size_t d = 0; d < pixel.size(); ++d) point = point.with(pixelAxes_[d], pixel[d]);
    const auto addTap = [&](const Point& tap, const Expr& input, const Expr& sum) {
      const Expr packed = vector * countOf(taps_) + tap(flatten(taps_, extentsOf(taps_)));
      const Expr w = weights_ ? b_.load(*weights_, packed * lanes_ + j) : tap(conv_.weight);
      return isFloat(type_) ? multiplyAdd(input, w, sum) : sum + input * w;
    };
    const int64_t unrolled = unrollsTaps() ? lengthOf(taps_.back()) : 1;
    const Expr& i = sums.operand(0);
    const auto tapsAlong = [&](size_t d) {
      if (!skipsPadding_) return Share(0, taps_[d].extent());
      return tapsWithin(conv_.windows[d], margins_[d], substitute(pixel[d], {i}, {0}),
                        substitute(pixel[d], {i}, {i.extent() - 1}));
    };
    const auto addLine = [&](const Point& line, bool isPadding) {
      const Share taps = tapsAlong(taps_.size() - 1);
      b_.loop(taps.count / unrolled, [&](const Expr& first) {
        Expr sum = sums;
        for (int64_t number = 0; number < unrolled; ++number) {
          const Point tap = line.with(taps_.back(), taps.first + first + number);
          sum = addTap(tap, isPadding ? zeroOf(type_) : readInput(tap, edge), sum);
        }
        b_.assign(sums, sum);
      });
    };
    std::function<void(size_t, const Point&, const Expr&)> addFrom;
    addFrom = [&](size_t d, const Point& outer, const Expr& inside) {
      if (d + 1 == taps_.size()) {
        b_.when(inside, [&] { addLine(outer, false); });
        return b_.when(!inside, [&] { addLine(outer, true); });
      }
      const Window& window = conv_.windows[d];
      const Share taps = tapsAlong(d);
      b_.loop(taps.count, [&](const Expr& step) {
        const Expr tap = taps.first + step;
        addFrom(d + 1, outer.with(taps_[d], tap),
                inPlace_ ? inside & isInside(window, inputOf(window, pixel[d], tap)) : inside);
      });
    };

    b_.assign(sums, point(conv_.bias));
    addFrom(0, point, boolean(true));
    storeTile(b_, problem_.stage, point, sums);
  }

  const Problem& problem_;
  const Conv& conv_;
  ElementType type_;
  int64_t lanes_;
  int64_t vectors_;
  Exprs pixelAxes_;
  Exprs taps_;
  bool inPlace_;  ///< The input is read where it lies, and not from a Patch
  bool skipsPadding_ = false;
  std::optional<Expansion> expansion_;
  const std::optional<TrailingSum>& pooling_;
  Builder b_;

  Point image_;
  Expr firstLine_;
  Expr firstVector_;
  std::optional<Patch> patch_;
  Exprs margins_;               ///< Of the padding that it holds, if it skips the rest
  std::optional<int> weights_;  ///< Packed as [vector][taps][lane]
};

/// Why the convolution is faster without these neighbours; empty if it is not.
std::string lossBy(const Neighbours& neighbours, const Stage& stage, const Target& target) {
  const Conv& conv = std::get<Conv>(stage.anchor);
  const int64_t lanes = lanesOf(target, stage.result.type());
  const auto isPlain = [](const Window& window) {
    return window.padding.integer().value_or(-1) >= 0;
  };
  if (conv.windows.size() != 2 || !std::ranges::all_of(conv.windows, isPlain))
    return "it takes two windows with a fixed padding";
  if (conv.groups < lanes) return "the channels do not fill a vector";
  // With 72 channels, 16 threads took 1.8 times as long.
  if (target.processors > 2 && conv.groups * bytesOf(stage.result.type()) % cacheLineBytes != 0)
    return "threads that split these channels would share cache lines";
  const Window& down = conv.windows[0];
  const int64_t slices = divideUp(conv.groups, neighbours.producer ? 2 * lanes : lanes) *
                         std::max<int64_t>(conv.batch.extent().bounds().low, 1);
  const int64_t bands = divideUp(target.processors * 3, slices * 4);
  if (neighbours.pooling) {
    if (bands > 1) return "whole planes are too few tasks for the threads";
    const Expr plane = countOf({down.input, conv.windows[1].input});
    return plane.bounds().high <= mostPooledPixels && isTrue(countOf(pixelAxesOf(conv)) > 0)
               ? ""
               : "a plane may not fit in the cache";
  }
  const int64_t repeatedLines = (bands - 1) * (*spanOf(down, 1).integer() - down.stride);
  return repeatedLines * 8 <= down.input.extent().integer().value_or(typicalLines)
             ? ""
             : "the threads' bands would compute too many lines twice";
}

}  // namespace

bool isDepthwise(const Conv& conv) {
  return conv.groups > 1 && conv.groupChannel.extent().integer() == 1 &&
         conv.feature.extent().integer() == conv.groups &&
         std::all_of(conv.windows.begin(), conv.windows.end(),
                     [](const Window& window) { return window.tap.extent().integer(); });
}

Program depthwiseConv(const Problem& problem, const Neighbours& neighbours) {
  return DepthwiseConv(problem, neighbours).write();
}

double depthwiseConvCycles(const Problem& problem) {
  const Neighbours none;
  return DepthwiseConv(problem, none).blockSize().cycles;
}

}  // namespace smalti::internal::codegen::cpu

namespace smalti::internal::codegen {

Verdict acceptCpuDepthwise(const Kernel& kernel, const Target& target) {
  const std::vector<Stage>& stages = kernel.stages;
  const bool expands = stages.front().is<Contract>(), pools = stages.back().is<Reductions>();
  if ((!expands && !pools) || stages.size() != 1 + expands + pools) return {};
  const Stage& stage = stages[expands];
  const auto* conv = std::get_if<Conv>(&stage.anchor);
  if (!conv || !cpu::isDepthwise(*conv)) return {};

  Neighbours neighbours;
  if (expands) {
    const auto& matmul = std::get<Contract>(stages[0].anchor);
    if (!handsOverMatrix(kernel, matmul.m, matmul.n, imageLoadOf(*conv, countOf(matmul.n)))) {
      return Refusal{"the matmul's results are needed elsewhere, or in another layout"};
    }
    if (!cpu::Expansion::suits(stages[0]))
      return Refusal{"the matmul is not one of a Float32 matrix by weights"};
    neighbours.producer = stages[0];
  }
  if (pools) {
    neighbours.pooling = poolingAfter(stage, stages.back());
    if (!neighbours.pooling || neighbours.pooling->term != neighbours.pooling->stored)
      return Refusal{"the reduction is not a sum of each plane"};
    if (stage.outputs.size() != 1 || stage.buffers[stage.outputs[0].buffer].onChip)
      return Refusal{"the pooling reads back the one output, which nothing else needs in memory"};
  }
  if (std::string loss = cpu::lossBy(neighbours, stage, target); !loss.empty())
    return Refusal{std::move(loss)};
  return accepted(stage, target, [neighbours](const Problem& problem) -> Candidates {
    return {[=] { return cpu::depthwiseConv(problem, neighbours); }};
  });
}

}  // namespace smalti::internal::codegen
