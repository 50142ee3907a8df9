// A convolution whose vectors run along a line of pixels, and whose weights are broadcast. It suits
// groups with too few features to fill a vector, and images that lie in planes, as NCHW ones do.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "codegen/templates/cpu/conv/conv.h"
#include "codegen/templates/cpu/conv/patch.h"

namespace smalti::internal::codegen::cpu {
namespace {

/// Accumulators: some features, at a run of pixels on each of some lines.
struct PlanarTile {
  int64_t features, lines, pixels;
  double cyclesPerOutput;  ///< For one step of the depth
};

PlanarTile tileFor(const Problem& problem, const Conv& conv, int64_t features) {
  const int64_t lanes = lanesOf(problem.target, problem.stage.result.type());
  const Exprs pixelAxes = pixelAxesOf(conv);
  const int64_t width = sizeOf({pixelAxes.back()}, problem.sizes),
                height = sizeOf({pixelAxes.begin(), pixelAxes.end() - 1}, problem.sizes);
  // A load takes a cycle, since it is not aligned, and two from the second-level cache. A stride
  // takes several loads.
  const bool spills =
      sizeOf({conv.groupChannel}, problem.sizes) * 4 * cacheLineBytes > problem.target.level1Bytes;
  const double cyclesPerLoad = conv.windows.back().stride * (spills ? 2.0 : 1.0);
  PlanarTile best{1, 1, lanes, INFINITY};
  for (int64_t vectors = 1; vectors <= 8; ++vectors) {
    for (int64_t lines = 1; lines <= std::min(height, 8 / vectors); ++lines) {
      const int64_t loads = vectors * lines;
      for (int64_t tall = 1;
           tall <= features && (tall + 1) * loads + 3 <= problem.target.vectorRegisters; ++tall) {
        const double step =
            std::max({tall * loads / 2.0, loads * cyclesPerLoad + tall / 2.0, 4.0}) + 0.5;
        const double tiles = static_cast<double>(
            divideUp(features, tall) * divideUp(height, lines) * divideUp(width, vectors * lanes));
        const double cycles = step * tiles / static_cast<double>(features * height * width);
        if (cycles < best.cyclesPerOutput) best = {tall, lines, vectors * lanes, cycles};
      }
    }
  }
  return best;
}

class PlanarConv {
 public:
  explicit PlanarConv(const Problem& problem)
      : problem_(problem),
        conv_(std::get<Conv>(problem.stage.anchor)),
        type_(problem.stage.result.type()),
        pixelAxes_(pixelAxesOf(conv_)),
        channels_(lengthOf(conv_.groupChannel)),
        features_(lengthOf(conv_.feature) / conv_.groups),
        tile_(tileFor(problem, conv_, features_)),
        bandUnit_(pixelAxes_.size() == 1 ? tile_.pixels : tile_.lines) {}

  /// Its rows are units of a band, and its columns are groups.
  Block blockSize() const {
    const auto& [stage, target, sizes] = problem_;
    const int64_t unitBytes = patchFor(2, 1).bytes() - patchFor(1, 1).bytes();
    // Channels-last inputs are read in whole cache lines.
    const int64_t groups =
        liesInPlanes(problem_, conv_) ? 1 : std::min(conv_.groups, divideUp(16, channels_));
    const int64_t outputs =
        bandUnit_ * sizeOf({pixelAxes_.begin() + 1, pixelAxes_.end()}, sizes) * features_;
    const Side units{divideUp(sizeOf({pixelAxes_[0]}, sizes), bandUnit_),
                     roomFor(target, 4 * unitBytes * groups), 0};
    const Side shares{divideUp(conv_.groups, groups), 1,
                      2 * groups * (patchFor(1, 1).bytes() - unitBytes) * cyclesPerFarByte};
    const double perUnit = outputs * sizeOf(conv_.depth(), sizes) * tile_.cyclesPerOutput +
                           2 * unitBytes * cyclesPerFarByte;
    Block block =
        chooseBlock(target, sizeOf({conv_.batch}, sizes), units, shares, groups * perUnit);
    block.columns = groups;
    return block;
  }

  Program write() const {
    Builder b(problem_.stage,
              fmt::format("planar_conv_{}x{}x{}", tile_.features, tile_.lines, tile_.pixels));
    const Block block = blockSize();
    const Expr& lineCount = pixelAxes_[0].extent();
    const Cut down(b, problem_, ceilDivide(lineCount, bandUnit_), block.rows);
    const Exprs task =
        b.tasks({conv_.batch.extent(), down.blocks, divideUp(conv_.groups, block.columns)});
    const Point image = Point().with(conv_.batch, task[0]);
    const Share lines(lineCount, down.size * bandUnit_, task[1]);
    const Share groups(conv_.groups, block.columns, task[2]);
    Patch patch = patchFor(block.rows, block.columns);
    patch.fill(b, image, lines, {groups.first * channels_, groups.count * channels_});

    // As [feature][depth], whatever the tile.
    const Exprs depth = patch.depthAxes();
    const int weights = b.pack(type_, joined({{conv_.feature}, depth}), conv_.weight);
    Shape band = extentsOf(pixelAxes_);
    band[0] = lines.count;
    const Expr width = band.back();
    band.pop_back();
    const Exprs tile = b.arange({tile_.features, tile_.lines, tile_.pixels});

    const auto convolve = [&](const Expr& group, const Expr& lineTile, const Expr& run,
                              const Expr& featureTile) {
      const Expr feature =
          (groups.first + group) * features_ + rowOf(featureTile, tile[0], features_);
      Exprs pixel = unflatten(rowOf(lineTile, tile[1], product(band)), band);
      pixel.push_back(run * tile_.pixels + tile[2]);
      Point point = image.with(conv_.feature, feature);
      const Expr sums = b.tile(tile, point(conv_.bias));
      const Expr corner = group * channels_ * patch.channelStride() + patch.offsetOf(pixel);
      patch.forEachRun(b, [&](const Expr& length, const Line& offset, const Expr& done) {
        accumulate(
            b, sums, length,
            [&](const Expr& k) { return b.load(weights, feature * countOf(depth) + done + k); },
            [&](const Expr& k) { return b.load(patch.buffer(), corner + offset(k)); });
      });
      if (knownMultiple(width) % tile_.pixels != 0) point.valid = pixel.back() < width;
      pixel[0] = pixel[0] + lines.first;
      for (size_t d = 0; d < pixel.size(); ++d) point = point.with(pixelAxes_[d], pixel[d]);
      storeOutputs(b, problem_.stage, point, sums);
    };
    b.loop(ceilDivide(product(band), tile_.lines), [&](const Expr& lineTile) {
      b.loop(ceilDivide(width, tile_.pixels), [&](const Expr& run) {
        b.loop(groups.count, [&](const Expr& group) {
          b.loop(divideUp(features_, tile_.features),
                 [&](const Expr& featureTile) { convolve(group, lineTile, run, featureTile); });
        });
      });
    });
    return b.finish(problem_.sizes);
  }

 private:
  Patch patchFor(int64_t units, int64_t groups) const {
    return {problem_, units * bandUnit_, groups * channels_, {.planar = true, .run = tile_.pixels}};
  }

  const Problem& problem_;
  const Conv& conv_;
  ElementType type_;
  Exprs pixelAxes_;
  int64_t channels_;  ///< Of one group, as are the features
  int64_t features_;
  PlanarTile tile_;
  int64_t bandUnit_;  ///< The outputs of one tile along the first window
};

}  // namespace

bool suitsPlanarConv(const Stage& stage) {
  const Conv& conv = std::get<Conv>(stage.anchor);
  return isFloat(stage.result.type()) && isPackable(stage, conv.weight) &&
         conv.windows.back().stride <= longestShuffledStride &&
         product(extentsOf(joined({{conv.feature}, conv.depth()}))).integer() > 0;
}

Program planarConv(const Problem& problem) { return PlanarConv(problem).write(); }
double planarConvCycles(const Problem& problem) { return PlanarConv(problem).blockSize().cycles; }

}  // namespace smalti::internal::codegen::cpu
