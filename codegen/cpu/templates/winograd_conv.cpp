// Winograd's convolution. Along one dimension, four outputs of a three-tap filter follow from six
// inputs with six multiplications instead of twelve:
//
//   outputs = A (G filter * B inputs)
//
// In two dimensions that is 36 for 144, and the sum over channels at each of the 36 positions is a
// matrix product: squares of pixels by features. A task transforms the inputs of a block of
// squares; then, for each panel of features, it does the products and transforms them back.
// The transformed filters are four times the size, so small images prefer squares of two.

#include <algorithm>

#include "codegen/cpu/templates/conv.h"
#include "codegen/cpu/templates/parts.h"
#include "codegen/templates/traversal.h"
#include "ops/error.h"

namespace smalti::codegen::cpu {
namespace {

constexpr ElementType real = ElementType::Float32;
constexpr int64_t fewestChannels = 16;
/// Weights too large to stay in a cache between runs come from memory at about this rate.
constexpr double cyclesPerWeightByte = 0.22;
/// More threads than this are taken to share the bandwidth of these.
constexpr int mostStreamingThreads = 16;

// Squares of four interpolate at 0, these, their negatives and infinity, which has half the
// rounding error of the usual 1 and 2. Squares of two use 0, 1, -1 and infinity.
constexpr double near = 0.625;
constexpr double far = 1.5;

Expr plus(const Expr& sum, double factor, const Expr& value) {
  return multiplyAdd(value, realConstant(real, factor), sum);
}

Exprs transformInputs(const Exprs& d) {
  if (d.size() == 4) return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]};
  const auto end = [&](int first) {
    return plus(plus(d[first + 4], -(near * near + far * far), d[first + 2]),
                near * near * far * far, d[first]);
  };
  Exprs result{end(0)};
  for (const auto& [point, other] : {std::pair{near, far}, {far, near}}) {
    const Expr even = plus(d[4], -other * other, d[2]);
    const Expr odd = plus(d[3], -other * other, d[1]);
    result.insert(result.end(), {plus(even, point, odd), plus(even, -point, odd)});
  }
  result.push_back(end(1));
  return result;
}

/// G: for each position, the factors of the three taps.
std::vector<std::array<double, 3>> filterFactors(int outputs) {
  if (outputs == 2) return {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};
  std::vector<std::array<double, 3>> rows{{1 / (near * near * far * far), 0, 0}};
  for (const auto& [point, other] :
       {std::pair{near, far}, {-near, far}, {far, near}, {-far, near}}) {
    const double scale = 1 / (2 * point * point * (point * point - other * other));
    rows.push_back({scale, scale * point, scale * point * point});
  }
  rows.push_back({0, 0, 1});
  return rows;
}

Exprs transformProducts(const Exprs& m) {
  if (m.size() == 4) return {m[0] + m[1] + m[2], m[1] - m[2] + m[3]};
  const Expr nearSum = m[1] + m[2];
  const Expr nearGap = m[1] - m[2];
  const Expr farSum = m[3] + m[4];
  const Expr farGap = m[3] - m[4];
  return {m[0] + nearSum + farSum, plus(nearGap * near, far, farGap),
          plus(nearSum * (near * near), far * far, farSum),
          plus(plus(m[5], near * near * near, nearGap), far * far * far, farGap)};
}

/// Applies `transform` down the columns of a square and then along its rows.
void transformSquare(Builder& b, int side, Exprs (*transform)(const Exprs&),
                     const std::function<Expr(int y, int x)>& read,
                     const std::function<void(int y, int x, const Expr& value)>& write) {
  std::vector<Exprs> rows;
  for (int x = 0; x < side; ++x) {
    Exprs column;
    for (int y = 0; y < side; ++y) column.push_back(b.keep(read(y, x)));
    column = transform(column);
    rows.resize(column.size());
    for (size_t y = 0; y < column.size(); ++y) rows[y].push_back(b.keep(column[y]));
  }
  for (size_t y = 0; y < rows.size(); ++y) {
    const Exprs row = transform(rows[y]);
    for (size_t x = 0; x < row.size(); ++x) write(y, x, row[x]);
  }
}

class Winograd {
 public:
  Winograd(const Problem& problem, int outputs)
      : problem_(problem),
        conv_(std::get<Conv>(problem.kernel.anchor)),
        outputs_(outputs),
        side_(outputs + 2),
        positions_(side_ * side_),
        channels_(*conv_.channel.extent().integer()),
        grid_{conv_.batch.extent(), ceilDivide(conv_.windows[0].output.extent(), outputs),
              ceilDivide(conv_.windows[1].output.extent(), outputs)},
        squares_(product(grid_)),
        tile_(chooseTile(problem, squares_, conv_.feature.extent(), {.evenRows = true})),
        rowTiles_(ceilDivide(squares_, tile_.rows)),
        panels_(divideUp(*conv_.feature.extent().integer(), tile_.columns)) {}

  Block blockSize() const {
    const Target& target = problem_.target;
    const double transform = 3.0 * positions_ * tile_.rows / lanesOf(target, real);
    const int64_t room = roomFor(target, positions_ * tile_.rows * channels_ * bytesOf(real));
    // With fewer row tiles to a panel, the products would wait for the weights.
    const Side rows{mostOf(rowTiles_, problem_.sizes), std::max<int64_t>(room, 5),
                    transform * channels_};
    const Side panels{panels_, panels_, panelBytes() * cyclesPerFarByte};
    return chooseBlock(target, 1, rows, panels,
                       positions_ * channels_ * tile_.cyclesPerStep + transform * tile_.columns);
  }

  double cycles() const {
    const Block block = blockSize();
    const double panelsOfThread = std::max<double>(
        block.columns, 1.0 * panels_ / std::min(problem_.target.processors, mostStreamingThreads));
    return std::max(block.cycles, panelsOfThread * panelBytes() * cyclesPerWeightByte);
  }

  Program write() const {
    Builder b(problem_.kernel,
              fmt::format("winograd{}_{}x{}", outputs_, tile_.rows, tile_.columns));
    const Block block = blockSize();
    const Exprs task =
        b.tasks({ceilDivide(rowTiles_, block.rows), divideUp(panels_, block.columns)});
    const Share rowTiles(rowTiles_, block.rows, task[0]);
    const Share squares(squares_, block.rows * tile_.rows, task[0]);
    const Share panels(panels_, block.columns, task[1]);
    const Slabs inputs = slabs(b, block, pitchFor(problem_.target, real, channels_));
    const Slabs products = slabs(b, block, tile_.columns);
    const int filters = packFilters(b);
    const Expr lane = b.arange(lanesOf(problem_.target, real));
    const auto [i, j] = b.arange(tile_.rows, tile_.columns);

    // The rows that fill up the last tile repeat the last square, since stale bits can be slow.
    b.loop(rowTiles.count * tile_.rows, [&](const Expr& row) {
      transformInput(b, inputs, row, minimum(squares.first + row, squares_ - 1), lane);
    });
    b.loop(panels.count, [&](const Expr& localPanel) {
      const Expr panel = panels.first + localPanel;
      b.loop(positions_, [&](const Expr& position) {
        const int64_t slab = channels_ * tile_.columns;
        const Expr start = (panel * positions_ + position) * slab;
        b.loop(rowTiles.count, [&](const Expr& rowTile) {
          const Expr row = rowTile * tile_.rows + i;
          const Expr sums = b.tile({i, j}, realConstant(ElementType::Float32, 0));
          accumulate(
              b, sums, channels_,
              [&](const Expr& k) { return b.load(inputs.buffer, inputs.at(position, row, k)); },
              [&](const Expr& k) { return b.load(filters, start + k * tile_.columns + j); },
              {filters, start + slab, channels_, tile_.columns, block.rows, rowTile});
          b.store(products.buffer, products.at(position, row, j), sums);
        });
      });
      b.loop(squares.count, [&](const Expr& row) {
        transformOutput(b, products, row, squares.first + row, panel, lane);
      });
    });
    return b.finish(problem_.sizes);
  }

 private:
  /// Scratch memory with a matrix for each position, and in it a row for each square.
  struct Slabs {
    int buffer;
    int64_t pitch;
    int64_t size;
    Expr at(const Expr& position, const Expr& row, const Expr& column) const {
      return position * size + row * pitch + column;
    }
  };

  int64_t panelBytes() const { return positions_ * channels_ * tile_.columns * bytesOf(real); }

  Slabs slabs(Builder& b, const Block& block, int64_t pitch) const {
    // An odd number of lines apart, the positions of one square spread over the cache's sets.
    const int64_t line = cacheLineBytes / bytesOf(real);
    const int64_t size = (divideUp(block.rows * tile_.rows * pitch, line) | 1) * line;
    return {b.scratch(real, positions_ * size), pitch, size};
  }

  int packFilters(Builder& b) const {
    const Exprs axes{b.newAxis(panels_), b.newAxis(side_), b.newAxis(side_), conv_.groupChannel,
                     b.newAxis(tile_.columns)};
    const Point point =
        inTiles({}, {conv_.feature}, axes[0] * tile_.columns + axes[4], tile_.columns);
    const auto factors = filterFactors(outputs_);
    const auto transform = [&](const Expr& position, const std::function<Expr(int)>& tapValue) {
      Expr sum;
      for (int tap = 0; tap < 3; ++tap) {
        Expr factor = realConstant(real, factors[0][tap]);
        for (int other = 1; other < side_; ++other) {
          factor = where(equal(position, other), realConstant(real, factors[other][tap]), factor);
        }
        sum = tap == 0 ? factor * tapValue(tap) : sum + factor * tapValue(tap);
      }
      return sum;
    };
    // The sums down the columns are inside, where a row of positions shares them.
    return b.pack(real, axes, transform(axes[2], [&](int x) {
                    return transform(axes[1], [&](int y) {
                      return orZero(
                          point.with(conv_.windows[0].tap, y).with(conv_.windows[1].tap, x),
                          conv_.weight);
                    });
                  }));
  }

  void transformInput(Builder& b, const Slabs& inputs, const Expr& row, const Expr& square,
                      const Expr& lane) const {
    const Exprs place = unflatten(square, grid_);
    b.loop(ceilDivide(channels_, lane.extent()), [&](const Expr& vector) {
      const Expr channel = vector * lane.extent() + lane;
      const auto read = [&](int y, int x) {
        Point point = Point().with(conv_.batch, place[0]).at({conv_.channel}, channel);
        for (const int d : {0, 1}) {
          const Window& window = conv_.windows[d];
          const Expr input = place[1 + d] * outputs_ + (d == 0 ? y : x) - window.padding;
          point = point.with(window.input, input);
          point.valid = point.valid & (input >= 0) & (input < window.input.extent());
        }
        return orZero(point, conv_.input);
      };
      transformSquare(b, side_, transformInputs, read, [&](int y, int x, const Expr& value) {
        b.store(inputs.buffer, inputs.at(y * side_ + x, row, channel), value);
      });
    });
  }

  void transformOutput(Builder& b, const Slabs& products, const Expr& row, const Expr& square,
                       const Expr& panel, const Expr& lane) const {
    const Exprs place = unflatten(square, grid_);
    b.loop(tile_.columns / lane.extent(), [&](const Expr& vector) {
      const Expr column = vector * lane.extent() + lane;
      const Point features = inTiles(Point().with(conv_.batch, place[0]), {conv_.feature},
                                     panel * tile_.columns + column, tile_.columns);
      const Expr bias = b.keep(features(conv_.bias));
      const auto read = [&](int y, int x) {
        return b.load(products.buffer, products.at(y * side_ + x, row, column));
      };
      transformSquare(b, side_, transformProducts, read, [&](int y, int x, const Expr& value) {
        Point point = features;
        Expr inside = boolean(true);
        for (const int d : {0, 1}) {
          const Expr& output = conv_.windows[d].output;
          const int within = d == 0 ? y : x;
          const Expr position = place[1 + d] * outputs_ + within;
          point = point.with(output, position);
          if (within > 0) inside = inside & (position < output.extent());
        }
        b.when(inside, [&] { storeOutputs(b, problem_.kernel, point, value + bias); });
      });
    });
  }

  const Problem& problem_;
  const Conv& conv_;
  int outputs_;
  int side_;
  int positions_;
  int64_t channels_;
  Shape grid_;  ///< Of squares: images, down and across
  Expr squares_;
  RegisterTile tile_;
  Expr rowTiles_;
  int64_t panels_;
};

}  // namespace

bool suitsWinograd(const Problem& problem) {
  const Conv& conv = std::get<Conv>(problem.kernel.anchor);
  const auto plain = [](const Window& window) {
    return window.tap.extent().integer() == 3 && window.stride == 1 && window.dilation == 1;
  };
  return problem.kernel.result.type() == real && conv.groups == 1 && conv.windows.size() == 2 &&
         std::all_of(conv.windows.begin(), conv.windows.end(), plain) &&
         conv.channel.extent().integer().value_or(0) >= fewestChannels &&
         conv.feature.extent().integer().value_or(0) >= fewestChannels &&
         isPackable(problem.kernel, conv.weight);
}

Program winogradConv(const Problem& problem, int outputs) {
  return Winograd(problem, outputs).write();
}

double winogradConvCycles(const Problem& problem, int outputs) {
  return Winograd(problem, outputs).cycles();
}

}  // namespace smalti::codegen::cpu
