// A convolution as a GEMM that is never written out. A tile's rows are successive output
// pixels, running on across lines; each has a pointer into the task's Patch, and all move together
// over the taps and channels.

#include <algorithm>

#include "codegen/templates/cpu/conv/conv.h"
#include "codegen/templates/cpu/conv/padding.h"
#include "codegen/templates/cpu/conv/patch.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::cpu {
namespace {

/// A band has at least this many row tiles, to amortise each panel of weights.
constexpr int64_t fewestRowTiles = 8;

class DirectConv {
 public:
  explicit DirectConv(const Problem& problem)
      : problem_(problem),
        conv_(std::get<Conv>(problem.stage.anchor)),
        type_(problem.stage.result.type()),
        pixelAxes_(pixelAxesOf(conv_)),
        lines_(pixelAxes_[0].extent()),
        linePixels_(product(extentsOf(std::span(pixelAxes_).subspan(1)))),
        channels_(conv_.groupChannel.extent()),
        features_(conv_.feature.extent() / conv_.groups),
        planar_(channels_.integer().value_or(INT64_MAX) < lanesOf(problem.target, type_) &&
                liesInPlanes(problem, conv_)),
        tile_(chooseTile(problem, lines_ * linePixels_, features_, {.narrowsLastPanel = true})),
        panels_(ceilDivide(features_, tile_.columns)) {
    depthAxes_ = patchFor(1).depthAxes();
    depth_ = countOf(depthAxes_);
    packed_ = isPackable(problem.stage, conv_.weight) && features_.integer() && depth_.integer();
    // A tile has much of a line, along which it can skip only the taps that no pixel of that uses.
    const Window& last = conv_.windows.back();
    const double alongLine =
        (2.0 * size(last.input.extent()) - 1) / size(last.tap.extent() * last.dilation);
    cutWindows_ = conv_.windows.size() - (alongLine < 1 && !planar_ ? 0 : 1);
    const double left =
        tapsInside(std::span(conv_.windows).first(conv_.windows.size() - 1), problem.sizes) *
        (cutWindows_ == conv_.windows.size() ? alongLine : 1);
    if (packed_ && isFloat(type_) && left <= mostTapsLeft) {
      tapsLeft_ = left;
    } else {
      cutWindows_ = 0;
    }
  }

  Block blockSize() const {
    const Target& target = problem_.target;
    const int64_t linePixels = std::max<int64_t>(size(linePixels_), 1);
    const int64_t lineBytes = patchFor(2).bytes() - patchFor(1).bytes();
    const Side lines{
        size(lines_),
        std::max(roomFor(target, lineBytes), divideUp(fewestRowTiles * tile_.rows, linePixels)),
        2 * lineBytes * cyclesPerFarByte};
    const double tileCycles = size(depth_) * tile_.cyclesPerStep * tapsLeft_;
    // On average half a tile at the end of each band is wasted.
    const Side panels{size(panels_), size(panels_),
                      panelBytes() * cyclesPerFarByte * (packed_ ? 1 : 5) + tileCycles / 2};
    return chooseBlock(target, size(conv_.batch.extent()) * conv_.groups, lines, panels,
                       tileCycles * linePixels / tile_.rows);
  }

  Program write() const {
    Builder b(problem_.stage, fmt::format("conv_{}x{}", tile_.rows, tile_.columns));
    const Block block = blockSize();
    const Cut down(b, problem_, lines_, block.rows), across(b, problem_, panels_, block.columns);
    const Exprs task = b.tasks({conv_.batch.extent(), down.blocks, conv_.groups, across.blocks});
    const Point image = Point().with(conv_.batch, task[0]);
    const Share lines = down[task[1]];
    const Expr& group = task[2];
    const Share panels = across[task[3]];

    Patch patch = patchFor(block.rows);
    const int weights = packed_ ? packWeights(b) : b.scratch(type_, size(depth_) * tile_.columns);
    const auto stageWeights = [&](const Expr& panel) {
      if (packed_) return;
      copyToScratch(
          b, problem_.target, weights, depth_, tile_.columns, false,
          [&](const Expr& k, const Expr& j) { return k * tile_.columns + j; },
          [&](const Expr& k, const Expr& j) { return weight(group, panels.first + panel, k, j); });
    };

    const bool rowsOutside = packed_ && size(lines_ * linePixels_) > size(features_) &&
                             block.columns <= roomFor(problem_.target, panelBytes());
    const Expr pixels = lines.count * linePixels_;
    const Expr panelSize = depth_ * tile_.columns;
    Exprs margins, filled;
    if (cutWindows_ > 0) {
      margins = marginsFor(b, problem_, weights, (group * panels_ + panels.first) * panelSize,
                           panels.count * panelSize);
    }
    // While one of a tile's pixels is within the margins, the others may be far outside them.
    for (size_t d = 0; d < margins.size(); ++d) {
      const Window& window = conv_.windows[d];
      const Expr& outputs = window.output.extent();
      filled.push_back(margins[d] + (d < cutWindows_
                                         ? outputs * window.stride
                                         : spanOf(window, outputs) + maximum(window.padding, 0)));
    }
    patch.fill(b, image, lines, {group * channels_, channels_}, filled);
    const auto multiply = [&](const Expr& rowTile, const Expr& next, const PanelTile& tile) {
      const auto& [i, j, panel, inside] = tile;
      const Expr row = rowOf(rowTile, i, pixels);
      Point features = featuresOf(image, group, panel, j);
      features.valid = inside;
      const Point point = features.within(pixelAxes_, lines.first * linePixels_ + row);
      prefetchOutputs(b, problem_.stage, point, j);
      const Expr sums = b.tile({i, j}, type_);
      b.assign(sums, features(conv_.bias));
      const Expr start = packed_ ? (group * panels_ + panel) * panelSize : 0;
      const int64_t passes = divideUp(block.rows * size(linePixels_), tile_.rows);
      const Lookahead lookahead = packed_ && !rowsOutside
                                      ? Lookahead(b, weights, (group * panels_ + next) * panelSize,
                                                  depth_, tile_.columns, passes, rowTile)
                                      : Lookahead();
      const Expr corner = patch.offsetOf(unflatten(row, extentsOf(pixelAxes_)));
      const auto addRun = [&](const Expr& length, const Line& offset, const Expr& done) {
        accumulate(
            b, sums, length,
            [&](const Expr& k) { return b.load(patch.buffer(), corner + offset(k)); },
            [&](const Expr& k) { return b.load(weights, start + (done + k) * tile_.columns + j); },
            lookahead.after(done));
      };
      patch.forEachRun(b, addRun, tapsOfTile(point, i, margins));
      const auto store = [&](const Line& rowAt) {
        const Expr pixel = lines.first * linePixels_ + rowAt(tile.i);
        storeTile(b, problem_.stage, features.within(pixelAxes_, pixel), sums);
      };
      forRowsOf(b, rowTile, tile_.rows, pixels, storesDown(problem_, pixelAxes_), store);
    };
    const auto inPanel = [&](const Expr& rowTile, const Expr& localPanel) {
      const Expr panel = panels.first + localPanel;
      forPanel(b, tile_, features_, panel, [&](const PanelTile& tile) {
        multiply(rowTile, nextPanel(b, panel, panels, block), tile);
      });
    };
    forEachTile(b, ceilDivide(pixels, tile_.rows), panels.count, rowsOutside, inPanel,
                stageWeights);
    return b.finish(problem_.sizes);
  }

 private:
  int64_t size(const Expr& extent) const { return mostOf(extent, problem_.sizes); }
  int64_t panelBytes() const { return size(depth_) * tile_.columns * bytesOf(type_); }
  Patch patchFor(int64_t lines) const {
    return {problem_, lines, size(channels_), {.planar = planar_}};
  }

  /// For each window that is cut, the taps at which some row `i` of a tile is within the margins.
  std::vector<Share> tapsOfTile(const Point& point, const Expr& i, const Exprs& margins) const {
    std::vector<Share> taps;
    for (size_t d = 0; d < cutWindows_; ++d) {
      const Expr output = substitute(pixelAxes_[d], point.from, point.to);
      Expr least = substitute(output, {i}, {0}), most = least;
      for (int64_t row = 1; row < tile_.rows; ++row) {
        least = minimum(least, substitute(output, {i}, {row}));
        most = maximum(most, substitute(output, {i}, {row}));
      }
      taps.push_back(tapsWithin(conv_.windows[d], margins[d], most, least));
    }
    return taps;
  }

  /// `point` at column `j` of one of a group's panels.
  Point featuresOf(const Point& point, const Expr& group, const Expr& panel, const Expr& j) const {
    const Expr feature = panel * tile_.columns + j;
    Point placed = point.with(conv_.feature, group * features_ + feature);
    if (!isTrue(equal(features_ % tile_.columns, 0))) placed.valid = feature < features_;
    return placed;
  }

  Expr weight(const Expr& group, const Expr& panel, const Expr& k, const Expr& j) const {
    return orZero(featuresOf({}, group, panel, j).within(depthAxes_, k), conv_.weight);
  }

  int packWeights(Builder& b) const {
    const Expr group = b.newAxis(conv_.groups);
    const Expr panel = b.newAxis(panels_);
    const Expr j = b.newAxis(tile_.columns);
    return b.pack(type_, joined({{group, panel}, depthAxes_, {j}}),
                  orZero(featuresOf({}, group, panel, j), conv_.weight));
  }

  const Problem& problem_;
  const Conv& conv_;
  ElementType type_;
  Exprs pixelAxes_;
  Expr lines_;
  Expr linePixels_;
  Expr channels_;  ///< Of one group, as are the features
  Expr features_;
  bool planar_;
  RegisterTile tile_;
  Expr panels_;
  Exprs depthAxes_;  ///< Taps and channels, in the patch's order
  Expr depth_;
  bool packed_;
  size_t cutWindows_;    ///< Along so many, a tile skips the taps that read only padding
  double tapsLeft_ = 1;  ///< The share of them that it takes
};

}  // namespace

Program directConv(const Problem& problem) { return DirectConv(problem).write(); }
double directConvCycles(const Problem& problem) { return DirectConv(problem).blockSize().cycles; }

}  // namespace smalti::internal::codegen::cpu
