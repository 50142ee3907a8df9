// A 3x3 convolution by the transforms of winograd_transforms.h. A square of 4x4 outputs takes 36
// multiplications for 144, and the sum over channels at each of the 36 positions is a matrix
// matmul: squares of pixels by features. A task transforms the inputs of a block of squares; then,
// for each panel of features, it does the matmuls and transforms them back. The transformed
// filters are four times the size, so small images prefer squares of two.
//
// Quantised operands are transformed into 16-bit integers, which are multiplied in pairs.

#include <algorithm>
#include <cfloat>

#include "codegen/backends/cpu/dot.h"
#include "codegen/templates/cpu/common/parts.h"
#include "codegen/templates/cpu/conv/conv.h"
#include "codegen/templates/cpu/conv/winograd_transforms.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::cpu {
namespace {

using enum ElementType;

constexpr int64_t fewestChannels = 16;
/// Weights too large to stay in a cache between runs come from memory at about this rate.
constexpr double cyclesPerWeightByte = 0.22;
/// More threads than this are taken to share the bandwidth of these.
constexpr int mostStreamingThreads = 16;
/// How far a square's largest matmul may exceed its least output. The ratio is about 50 for normal
/// numbers; at this one, the small outputs are off by under 1e-4 of their usual size.
constexpr double widestSpread = 0x1p9;

/// value(index), for an index below `count` that is not known yet.
Expr chosenBy(const Expr& index, int count, const std::function<Expr(int)>& value) {
  Expr chosen = value(0);
  for (int other = 1; other < count; ++other)
    chosen = where(equal(index, other), value(other), chosen);
  return chosen;
}

/// Whether the integers stay within the bounds that winograd_transforms.h sets.
bool suitsIntegers(const Conv& conv) {
  const auto largest = [](const Expr& value) {
    return std::max(-rangeOf(value).low, rangeOf(value).high);
  };
  const int64_t input = largest(conv.input), weight = largest(conv.weight);
  return std::max(input, weight) <= UINT8_MAX &&
         isTrue(conv.channel.extent() * (9 * input * weight) < 1 << 29);
}

/// A square's pixels are a dilation apart, so that many squares interleave.
Expr squaresAlong(const Window& window, int outputs) {
  const Expr& length = window.output.extent();
  if (window.dilation == 1) return ceilDivide(length, outputs);
  const int64_t period = outputs * window.dilation;
  return length / period * window.dilation + minimum(length % period, window.dilation);
}

class Winograd {
 public:
  Winograd(const Problem& problem, int outputs)
      : problem_(problem),
        conv_(std::get<Conv>(problem.stage.anchor)),
        type_(problem.stage.result.type()),
        operandType_(type_ == Int32 ? Int16 : type_),
        group_(wordBytes / bytesOf(operandType_)),
        transforms_(winogradTransforms(type_, outputs)),
        outputs_(outputs),
        side_(outputs + 2),
        positions_(side_ * side_),
        channels_(roundUp(lengthOf(conv_.channel), group_)),
        grid_{conv_.batch.extent(), squaresAlong(conv_.windows[0], outputs),
              squaresAlong(conv_.windows[1], outputs)},
        squares_(product(grid_)),
        tile_(chooseTile(problem, squares_, conv_.feature.extent(),
                         {.evenRows = true, .spareRegisters = group_ - 1})),
        rowTiles_(ceilDivide(squares_, tile_.rows)),
        panels_(divideUp(lengthOf(conv_.feature), tile_.columns)) {}

  Block blockSize() const {
    const Target& target = problem_.target;
    const double transform = 3.0 * positions_ * tile_.rows / lanesOf(target, type_);
    const int64_t room =
        roomFor(target, positions_ * tile_.rows * channels_ * bytesOf(operandType_));
    // With fewer row tiles to a panel, the matmuls would wait for the weights.
    const Side rows{mostOf(rowTiles_, problem_.sizes), std::max<int64_t>(room, 5),
                    transform * channels_};
    const Side panels{panels_, panels_, panelBytes() * cyclesPerFarByte};
    return chooseBlock(
        target, 1, rows, panels,
        positions_ * channels_ * tile_.cyclesPerStep / group_ + transform * tile_.columns);
  }

  double cycles() const {
    const Block block = blockSize();
    const double panelsOfThread = std::max<double>(
        block.columns, 1.0 * panels_ / std::min(problem_.target.processors, mostStreamingThreads));
    return std::max(block.cycles, panelsOfThread * panelBytes() * cyclesPerWeightByte);
  }

  Program write() const {
    Builder b(problem_.stage,
              fmt::format("winograd{}{}_{}x{}", outputs_, type_ == Int32 ? "_int16" : "",
                          tile_.rows, tile_.columns));
    const Block block = blockSize();
    const Cut down(b, problem_, rowTiles_, block.rows), across(b, problem_, panels_, block.columns);
    const Exprs task = b.tasks({down.blocks, across.blocks});
    const Share rowTiles = down[task[0]], panels = across[task[1]];
    const Share squares(squares_, down.size * tile_.rows, task[0]);
    const Slabs inputs =
        slabs(b, block, operandType_, pitchFor(problem_.target, operandType_, channels_));
    const Slabs products = slabs(b, block, type_, tile_.columns);
    const int filters = packFilters(b);
    const Expr lane = b.arange(lanesOf(problem_.target, type_));
    const auto [i, j] = b.arange(tile_.rows, tile_.columns);
    // Small buckets share the program, and leave the rest of the next filters to the hardware.
    const int64_t passes = b.isDynamic() ? std::max(block.rows, Lookahead::manyPasses) : block.rows;

    // The rows that fill up the last tile repeat the last square, since stale bits can be slow.
    b.loop(rowTiles.count * tile_.rows, [&](const Expr& row) {
      transformInput(b, inputs, row, minimum(squares.first + row, squares_ - 1), lane);
    });
    b.loop(panels.count, [&](const Expr& localPanel) {
      const Expr panel = panels.first + localPanel;
      b.loop(positions_, [&](const Expr& position) {
        const Expr start = filtersAt(panel, position);
        b.loop(rowTiles.count, [&](const Expr& rowTile) {
          const Expr row = rowTile * tile_.rows + i;
          const Expr sums = b.tile({i, j}, type_);
          const Lookahead lookahead(b, filters, filtersAt(panel, position + 1), channels_,
                                    tile_.columns, passes, rowTile);
          const Line left = [&](const Expr& k) {
            return b.load(inputs.buffer, inputs.at(position, row, k));
          };
          if (type_ == Int32) {
            sumDots(b, sums, left, {filters, Int16, start, channels_, tile_.columns, group_},
                    group_, lookahead);
          } else {
            b.assign(sums, 0);
            accumulate(
                b, sums, channels_, left,
                [&](const Expr& k) { return b.load(filters, start + k * tile_.columns + j); },
                lookahead);
          }
          b.store(products.buffer, products.at(position, row, j), sums);
        });
      });
      b.loop(squares.count, [&](const Expr& row) {
        const Exprs place = unflatten(squares.first + row, grid_);
        const Expr trusted = transformOutput(b, products, row, place, panel, lane);
        b.when(!trusted, [&] { convolveDirectly(b, place, panel); });
      });
    });
    return b.finish(problem_.sizes);
  }

 private:
  /// Scratch memory with a matrix for each position, and in it a row for each square.
  struct Slabs {
    int buffer;
    int64_t pitch;
    Expr size;
    Expr at(const Expr& position, const Expr& row, const Expr& column) const {
      return position * size + row * pitch + column;
    }
  };

  int64_t panelBytes() const {
    return positions_ * channels_ * tile_.columns * bytesOf(operandType_);
  }
  Expr filtersAt(const Expr& panel, const Expr& position) const {
    return (panel * positions_ + position) * (channels_ * tile_.columns);
  }

  Slabs slabs(Builder& b, const Block& block, ElementType type, int64_t pitch) const {
    // An odd number of lines apart, the positions of one square spread over the cache's sets.
    const int64_t line = cacheLineBytes / bytesOf(type);
    const int64_t size = (divideUp(block.rows * tile_.rows * pitch, line) | 1) * line;
    return {b.scratch(type, positions_ * size), pitch, b.parameter(size / line) * line};
  }

  Point featuresAt(const Point& point, const Expr& panel, const Expr& column) const {
    return inTiles(point, {conv_.feature}, panel * tile_.columns + column, tile_.columns);
  }

  int packFilters(Builder& b) const {
    const Exprs axes =
        b.newAxes({panels_, side_, side_, channels_ / group_, tile_.columns, group_});
    const Point point = inTiles(featuresAt({}, axes[0], axes[4]), {conv_.groupChannel},
                                axes[3] * group_ + axes[5], group_);
    const auto transform = [&](const Expr& position, const std::function<Expr(int)>& tapValue) {
      Expr sum;
      for (int tap = 0; tap < 3; ++tap) {
        const Expr factor = chosenBy(position, side_, [&](int known) {
          return cast(realConstant(Float32, transforms_.filter[known][tap]), type_);
        });
        sum = tap == 0 ? factor * tapValue(tap) : sum + factor * tapValue(tap);
      }
      return sum;
    };
    const auto weight = [&](int y, int x) {
      return orZero(point.with(conv_.windows[0].tap, y).with(conv_.windows[1].tap, x),
                    conv_.weight);
    };
    // The sums down the columns are inside, where a row of positions shares them.
    return b.pack(operandType_, axes, transform(axes[2], [&](int x) {
                    return transform(axes[1], [&](int y) { return weight(y, x); });
                  }));
  }

  /// Along window `d`, the output that is `within` steps into the square at `place`.
  Expr outputAt(const Exprs& place, int d, const Expr& within) const {
    const int64_t dilation = conv_.windows[d].dilation;
    return (place[1 + d] / dilation * outputs_ + within) * dilation + place[1 + d] % dilation;
  }

  /// Of a channel, counting from the first input that the square at `place` reads.
  Expr inputAt(const Exprs& place, const Expr& y, const Expr& x, const Expr& channel) const {
    Point point = Point().with(conv_.batch, place[0]).at({conv_.channel}, channel);
    for (const int d : {0, 1}) {
      const Window& window = conv_.windows[d];
      const Expr input = outputAt(place, d, d == 0 ? y : x) - window.padding;
      point =
          point.with(window.input, input).onlyIf(input >= 0).onlyIf(input < window.input.extent());
    }
    return orZero(point, conv_.input);
  }

  void transformInput(Builder& b, const Slabs& inputs, const Expr& row, const Expr& square,
                      const Expr& lane) const {
    const Exprs place = unflatten(square, grid_);
    b.loop(ceilDivide(channels_, lane.extent()), [&](const Expr& vector) {
      const Expr channel = vector * lane.extent() + lane;
      const auto read = [&](int y, int x) { return inputAt(place, y, x, channel); };
      transformSquare(b, side_, transforms_.ofInputs, read, [&](int y, int x, const Expr& value) {
        b.store(inputs.buffer, inputs.at(y * side_ + x, row, channel), cast(value, operandType_));
      });
    });
  }

  /// Gives whether the outputs can be trusted. Each has an error in proportion to the square's
  /// largest matmul, even if it never reads the input that made that large, or infinite.
  Expr transformOutput(Builder& b, const Slabs& products, const Expr& row, const Exprs& place,
                       const Expr& panel, const Expr& lane) const {
    const bool rounds = isFloat(type_);
    // As integers, magnitudes keep their order and a NaN is the largest.
    const Expr ceiling = b.tile({lane}, cast(0, Int32)), floor = b.tile({lane}, cast(0, type_));
    b.loop(tile_.columns / lane.extent(), [&](const Expr& vector) {
      const Expr column = vector * lane.extent() + lane;
      const Point features = featuresAt(Point().with(conv_.batch, place[0]), panel, column);
      const Expr bias = b.keep(features(conv_.bias));
      const Expr least = b.tile({lane}, identityOf(Combiner::Minimum, type_));
      const auto read = [&](int y, int x) {
        const Expr product =
            b.keep(b.load(products.buffer, products.at(y * side_ + x, row, column)));
        if (rounds) b.assign(ceiling, maximum(ceiling, bitcast(apply(Op::Abs, {product}), Int32)));
        return product;
      };
      transformSquare(b, side_, transforms_.ofProducts, read, [&](int y, int x, const Expr& value) {
        const Expr sum = b.keep(unscaled(transforms_, value)), size = apply(Op::Abs, {sum});
        Point point = features;
        Expr inside = boolean(true);
        for (const int d : {0, 1}) {
          const Expr& output = conv_.windows[d].output;
          const int within = d == 0 ? y : x;
          const Expr position = outputAt(place, d, within);
          point = point.with(output, position);
          if (within > 0) inside = inside & (position < output.extent());
        }
        b.when(inside, [&] {
          if (rounds) b.assign(least, where(size < least, size, least));
          storeOutputs(b, problem_.stage, point, sum + bias);
        });
      });
      if (rounds) b.assign(floor, where(least > floor, least, floor));
    });
    if (!rounds) return boolean(true);
    // One feature may be small at a pixel by chance; all of them only if its window is.
    const Expr largest = b.reduce(Combiner::Sum, bitcast(ceiling, type_), {lane});
    const Expr allowed = b.reduce(Combiner::Sum, floor, {lane}) * widestSpread;
    // The transform multiplies by less than 2^8.
    return (largest <= allowed) & (largest < FLT_MAX / 0x1p8);
  }

  /// Computes a square again, a line at a time, from the filters as the model has them.
  void convolveDirectly(Builder& b, const Exprs& place, const Expr& panel) const {
    const int64_t lanes = lanesOf(problem_.target, type_);
    const auto [x, lane] = b.arange(outputs_, lanes);
    const Exprs axes = b.newAxes({panels_, 9, channels_, tile_.columns});
    const Point packed = featuresAt({}, axes[0], axes[3])
                             .within({conv_.windows[0].tap, conv_.windows[1].tap}, axes[1])
                             .with(conv_.groupChannel, axes[2]);
    const int filters = b.pack(type_, axes, orZero(packed, conv_.weight));
    const Window& down = conv_.windows[0];
    const Expr lines =
        minimum(ceilDivide(down.output.extent() - outputAt(place, 0, 0), down.dilation), outputs_);
    b.loop(tile_.columns / lanes * lines, [&](const Expr& step) {
      const Expr y = step / (tile_.columns / lanes);
      const Expr column = step % (tile_.columns / lanes) * lanes + lane;
      const Point point = featuresAt(Point().with(conv_.batch, place[0]), panel, column)
                              .with(down.output, outputAt(place, 0, y))
                              .at({conv_.windows[1].output}, outputAt(place, 1, x));
      const Expr sums = b.tile({x, lane}, point(conv_.bias));
      b.loop(9, [&](const Expr& tap) {
        b.loop(channels_, [&](const Expr& channel) {
          const Expr weight =
              b.load(filters, flatten(Exprs{panel, tap, channel, column}, extentsOf(axes)));
          b.assign(sums,
                   multiplyAdd(inputAt(place, y + tap / 3, x + tap % 3, channel), weight, sums));
        });
      });
      storeOutputs(b, problem_.stage, point, sums);
    });
  }

  const Problem& problem_;
  const Conv& conv_;
  ElementType type_;
  ElementType operandType_;  ///< Of the transformed inputs and filters
  int64_t group_;            ///< Of those in a word
  WinogradTransforms transforms_;
  int outputs_;
  int side_;
  int positions_;
  int64_t channels_;  ///< In whole groups
  Shape grid_;        ///< Of squares: images, down and across
  Expr squares_;
  RegisterTile tile_;
  Expr rowTiles_;
  int64_t panels_;
};

}  // namespace

std::vector<int> winogradSquares(const Problem& problem) {
  const Conv& conv = std::get<Conv>(problem.stage.anchor);
  const auto plain = [](const Window& window) {
    return window.tap.extent().integer() == 3 && window.stride == 1;
  };
  if (conv.groups != 1 || conv.windows.size() != 2 || !std::ranges::all_of(conv.windows, plain) ||
      conv.channel.extent().integer().value_or(0) < fewestChannels ||
      conv.feature.extent().integer().value_or(0) < fewestChannels ||
      !isPackable(problem.stage, conv.weight)) {
    return {};
  }
  const ElementType type = problem.stage.result.type();
  // A zero weight hides a huge input from one output of a pixel while the other features show it.
  // The transforms would spoil that output, and their check, which is by pixel, not notice.
  const bool pruned = sparsityOf(problem.stage, conv.weight) != Sparsity::Dense;
  if (type == Float32 && !problem.stage.numerics.exact && !pruned) return {2, 4};
  // Instructions for bytes gain as much with no transforms.
  if (type == Int32 && problem.target.byteDots == DotUnit::None && suitsIntegers(conv))
    return {2, 3};
  return {};
}

Program winogradConv(const Problem& problem, int outputs) {
  return Winograd(problem, outputs).write();
}

double winogradConvCycles(const Problem& problem, int outputs) {
  return Winograd(problem, outputs).cycles();
}

}  // namespace smalti::internal::codegen::cpu
