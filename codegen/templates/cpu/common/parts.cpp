#include "codegen/templates/cpu/common/parts.h"

#include <algorithm>
#include <cmath>

#include "codegen/llvm/expand_math.h"
#include "codegen/templates/common/traversal.h"

namespace smalti::internal::codegen::cpu {
namespace {

constexpr int64_t unrolledSteps = 4;
/// Elements: enough independent vectors to hide the latency of a polynomial.
constexpr int64_t activatedTogether = 48;

/// How many of the rows of `sums` an epilogue takes at a time, if it takes a few.
int64_t rowsTogether(const Expr& sums) {
  const int64_t height = lengthOf(sums.operand(0));
  int64_t together = std::min(divideUp(activatedTogether, lengthOf(sums.operand(1))), height);
  while (height % together != 0) ++together;
  return together;
}

}  // namespace

Lookahead::Lookahead(Builder& b, int buffer, const Expr& next, const Expr& depth, int64_t columns,
                     int64_t passes, const Expr& pass)
    : buffer(buffer), mostPerStep(divideUp(columns, std::max<int64_t>(passes, 1))) {
  elementsPerStep = mostPerStep;
  if (b.isDynamic() && passes >= manyPasses) {
    elementsPerStep = b.parameter(mostPerStep);
    mostPerStep = divideUp(columns, manyPasses);
  }
  offset = next + pass * depth * elementsPerStep;
}

Lookahead Lookahead::after(const Expr& steps) const {
  Lookahead later = *this;
  if (offset.defined()) later.offset = offset + steps * elementsPerStep;
  return later;
}

void Lookahead::fetch(Builder& b, const Expr& first, int64_t steps, ElementType type) const {
  const int64_t line = cacheLineBytes / bytesOf(type);
  for (int64_t ahead = 0; ahead < steps * mostPerStep; ahead += line) {
    b.prefetch(buffer, place(after(first).offset + ahead));
  }
}

Expr nextPanel(Builder& b, const Expr& panel, const Share& panels, const Block& block) {
  const Expr beyond = b.parameter(block.runsOn ? 1 : 0, {0, 1});
  return beyond == 1 ? panel + 1 : minimum(panel + 1, panels.first + panels.count - 1 + beyond);
}

void accumulate(Builder& b, const Expr& sums, const Expr& depth, const Line& left,
                const Line& right, const Lookahead& lookahead) {
  const auto run = [&](const Expr& first, int64_t steps) {
    lookahead.fetch(b, first, steps, sums.type());
    for (int64_t step = 0; step < steps; ++step) {
      const Expr x = left(first + step);
      const Expr y = right(first + step);
      b.assign(sums, isFloat(sums.type()) ? multiplyAdd(x, y, sums) : sums + x * y);
    }
  };
  if (depth.integer() && *depth.integer() < 2 * unrolledSteps) return run(0, *depth.integer());
  b.loop(depth / unrolledSteps, [&](const Expr& k) { run(k * unrolledSteps, unrolledSteps); });
  b.loop(depth % unrolledSteps,
         [&](const Expr& k) { run(depth / unrolledSteps * unrolledSteps + k, 1); });
}

void sumDots(Builder& b, const Expr& sums, const Line& left, const DotPanel& right, int64_t step,
             const Lookahead& lookahead) {
  const Expr k = b.arange(step);
  const Expr inGroups =
      (k / right.group * right.columns + sums.operand(1)) * right.group + k % right.group;
  const auto run = [&](const Expr& first, int64_t steps) {
    lookahead.fetch(b, first, steps * step, right.type);
    for (int64_t done = 0; done < steps * step; done += step) {
      const Expr start = right.start + (first + done) * right.columns;
      b.dot(sums, left(first + done + k), b.load(right.buffer, start + inGroups), k, boolean(true));
    }
  };
  const int64_t unrolled = step == right.group ? unrolledSteps : 1;
  const int64_t rounds = right.depth / (unrolled * step);
  b.assign(sums, 0);
  b.loop(rounds, [&](const Expr& round) { run(round * (unrolled * step), unrolled); });
  run(rounds * unrolled * step, right.depth / step % unrolled);
  b.waitForDots();
}

void unlessFinite(Builder& b, const Expr& values, const std::function<void()>& body) {
  const Expr total = b.reduce(Combiner::Sum, values, values.operands());
  b.when(!(apply(Op::Abs, {total}) < realConstant(total.type(), INFINITY)), body);
}

Expr rowOf(const Expr& tile, const Expr& i, const Expr& rows) {
  return rowOf(tile, i, i.extent(), rows);
}

Expr rowOf(const Expr& tile, const Expr& i, const Expr& height, const Expr& rows) {
  if (isTrue(equal(rows % height, 0))) return tile * height + i;
  if (isTrue(height <= rows)) return minimum(tile * height, rows - height) + i;
  return minimum(tile * height + i, rows - 1);
}

void forRowsOf(Builder& b, const Expr& tile, int64_t height, const Expr& rows, bool runsDown,
               const std::function<void(const Line&)>& body) {
  const bool mayRepeat = runsDown && !isTrue(height <= rows) && !isTrue(equal(rows % height, 0));
  const Expr whole = mayRepeat ? (tile + 1) * height <= rows : boolean(false);
  b.when(whole, [&] { body([&](const Expr& i) { return tile * height + i; }); });
  b.when(!whole, [&] { body([&](const Expr& i) { return rowOf(tile, i, height, rows); }); });
}

bool storesDown(const Problem& problem, const Exprs& rows) {
  const Stage& stage = problem.stage;
  const Exprs order = inMemoryOrder(stage.axes, stage.outputs.front().offset, problem.sizes);
  return !order.empty() && containsAny(order.back(), rows);
}

void forPanel(Builder& b, const RegisterTile& tile, const Expr& columns, const Expr& panel,
              const std::function<void(const PanelTile&)>& body) {
  const auto write = [&](int64_t width, const Expr& number, const Expr& existing) {
    const auto [i, j] = b.arange(tile.rows, width);
    body({i, j, number, j < existing});
  };
  if (isTrue(equal(columns % tile.columns, 0))) return write(tile.columns, panel, tile.columns);
  if (!columns.integer()) return write(tile.columns, panel, columns - panel * tile.columns);
  const int64_t whole = *columns.integer() / tile.columns, rest = *columns.integer() % tile.columns;
  if (whole > 0) b.when(panel < whole, [&] { write(tile.columns, panel, tile.columns); });
  b.when(panel >= whole, [&] { write(roundUp(rest, tile.lanes), whole, rest); });
}

Point inTiles(const Point& point, const Exprs& axes, const Expr& position, int64_t width) {
  const bool whole = isTrue(equal(countOf(axes) % width, 0));
  return whole ? point.within(axes, position) : point.at(axes, position);
}

Expr orZero(const Point& point, const Expr& value) {
  return where(point.valid, point(value), cast(0, value.type()));
}

void forEachTile(Builder& b, const Expr& rowTiles, const Expr& panels, bool rowsOutside,
                 const std::function<void(const Expr&, const Expr&)>& body,
                 const std::function<void(const Expr&)>& enter) {
  b.loop(rowsOutside ? rowTiles : panels, [&](const Expr& outer) {
    enter(outer);
    b.loop(rowsOutside ? panels : rowTiles,
           [&](const Expr& inner) { rowsOutside ? body(outer, inner) : body(inner, outer); });
  });
}

void copyToScratch(Builder& b, const Target& target, int buffer, const Expr& rows,
                   const Expr& columns, bool down, const Plane& place, const Plane& source) {
  const Expr& along = down ? rows : columns;
  const int64_t lanes = target.vectorBytes / 4;
  int64_t width = std::clamp<int64_t>(along.bounds().high, 1, lanes);
  while (width < target.vectorBytes && isTrue(equal(along % (2 * width), 0))) width *= 2;
  // Going down, several columns at a time let the store be transposed in registers.
  const auto copy = [&](int64_t height, const Expr& first, const Expr& count) {
    const auto [i, lane] = b.arange(height, height > 1 ? std::min(width, lanes) : width);
    b.loop(count, [&](const Expr& step) {
      sweep(b, along, lane, [&](const Expr& position, const Expr& inside) {
        const Expr across = first + step * height + i;
        const Expr& row = down ? position : across;
        const Expr& column = down ? across : position;
        b.store(buffer, place(row, column), guard(source(row, column), inside), inside);
      });
    });
  };
  if (!down) return copy(1, 0, rows);
  Expr done = 0, left = columns;
  for (const int64_t height : {lanes, int64_t{4}, int64_t{1}}) {
    copy(height, done, left / height);
    done = columns / height * height;
    left = columns % height;
  }
}

Expr mainLoad(const Expr& operand) {
  Expr main;
  for (const Expr& read : collect(operand, Op::Load)) {
    if (!main.defined() || collect(read, Op::Axis).size() >= collect(main, Op::Axis).size())
      main = read;
  }
  return main;
}

bool runsAlong(const Problem& problem, const Expr& operand, const Exprs& position,
               const Exprs& other) {
  const Expr read = mainLoad(operand);
  if (!read.defined()) return false;
  const Exprs axes = inMemoryOrder(joined({position, other}), read.operand(0), problem.sizes);
  return !axes.empty() && containsAny(axes.back(), position);
}

int64_t pitchFor(const Target& target, ElementType type, int64_t elements) {
  const int64_t pitch = roundUp(elements, target.vectorBytes / bytesOf(type));
  return pitch * bytesOf(type) % 1024 == 0 ? pitch + cacheLineBytes / bytesOf(type) : pitch;
}

void prefetchOutputs(Builder& b, const Stage& stage, const Point& point, const Expr& column) {
  const auto prefetch = [&](int buffer, const Expr& offset) {
    if (stage.buffers[buffer].constant || contains(offset, stage.result) || has(offset, Op::Load))
      return;
    const int64_t line = cacheLineBytes / bytesOf(stage.buffers[buffer].type);
    for (int64_t first = 0; first < lengthOf(column); first += line) {
      b.prefetch(buffer, substitute(point(offset), {column}, {first}));
    }
  };
  for (const Output& output : stage.outputs) {
    prefetch(output.buffer, output.offset);
    for (const Expr& read : collect(output.value, Op::Load)) prefetch(read.id(), read.operand(0));
  }
}

void storeOutputs(Builder& b, const Stage& stage, const Point& point, const Expr& result) {
  for (const Output& output : stage.outputs) {
    storeOutput(b, output, point.with(stage.result, result));
  }
}

void storeTile(Builder& b, const Stage& stage, const Point& point, const Expr& sums) {
  const bool activates = std::ranges::any_of(stage.outputs, [](const Output& output) {
    return anyNode(output.value, [](const Expr& node) { return ir::isMathFunction(node.op()); });
  });
  // An activation needs the registers that the tile fills.
  if (!activates || sums.operand(0).extent() == rowsTogether(sums)) {
    return storeOutputs(b, stage, point, sums);
  }
  storeThroughScratch(b, stage, point, sums, {});
}

void storeThroughScratch(Builder& b, const Stage& stage, const Point& point, const Expr& sums,
                         const Expr& addend) {
  const Expr& i = sums.operand(0);
  const Expr& j = sums.operand(1);
  const int64_t height = lengthOf(i), width = lengthOf(j);
  const int64_t together = rowsTogether(sums);
  const int parked = b.scratch(sums.type(), height * width);
  b.store(parked, i * width + j, sums);
  const auto [few, column] = b.arange(together, width);
  b.loop(height / together, [&](const Expr& step) {
    const Exprs place{step * together + few, column};
    Point placed = point;
    for (Expr& position : placed.to) position = substitute(position, {i, j}, place);
    placed.valid = substitute(point.valid, {i, j}, place);
    const Expr sum = b.load(parked, place[0] * width + column);
    storeOutputs(b, stage, placed,
                 addend.defined() ? sum + substitute(addend, {i, j}, place) : sum);
  });
}

}  // namespace smalti::internal::codegen::cpu
