// Pointwise work on a CPU that reads across the direction in which it stores. A task copies a block
// of each such operand into scratch memory, transposed, so that both sides move in long runs.

#include <fmt/core.h>

#include <algorithm>

#include "codegen/templates/common/traversal.h"
#include "codegen/templates/cpu/common/parts.h"
#include "codegen/templates/cpu/pointwise/interleave.h"

namespace smalti::internal::codegen {
namespace {

/// A block's elements, which fill half of the first-level cache, and the side of a square one.
constexpr int64_t blockElements = 4096, blockSide = 64;
constexpr int64_t lineElements = 16;  ///< Of Float32, in a line of the cache
/// A short side is shuffled in registers. The loads of n rows take n shuffles each, so that pays
/// for fewer of them than of columns.
constexpr int64_t mostShuffledRows = 4, mostShuffledColumns = 8;

/// A batch of matrices. Stores run along the columns, and the crossing loads along the rows.
struct Matrices {
  Exprs batch, rows, columns;
  Exprs crossing;
};

std::optional<Matrices> matricesOf(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  const Exprs axes = inMemoryOrder(stage.axes, stage.outputs[0].offset, sizes);
  Exprs values, straight, crossing;
  for (const Output& output : stage.outputs) {
    values.push_back(output.value);
    straight.push_back(output.offset);
  }
  const auto isAcross = [&](const Expr& read) { return crosses(read.operand(0), axes, sizes); };
  const Exprs reads = nodesOf(values, Op::Load);
  for (const Expr& read : reads) {
    const bool staged = isAcross(read) && crossing.size() < 4;
    staged ? crossing.push_back(read) : straight.push_back(read.operand(0));
  }
  if (crossing.empty()) return std::nullopt;

  const Expr offset = substitute(crossing[0].operand(0), {axes.back()}, {0});
  // One copy then serves for them all.
  if (values.size() == 1 && reads.size() > 1 && std::ranges::all_of(reads, isAcross)) {
    crossing = values;
    straight.resize(1);
  }
  const auto down = std::ranges::find(axes, inMemoryOrder(axes, offset, sizes).back());
  // Columns that the loads do not see as one axis cost a division each, so only few are merged.
  Exprs columns =
      mergeInnermost({down + 1, axes.end()}, joined({straight, loadOffsets(stage, crossing)}))
          .columns;
  if (sizeOf(columns, sizes) < blockSide / 2)
    columns = mergeInnermost({down + 1, axes.end()}, straight).columns;
  const Exprs others(axes.begin(), axes.end() - std::ssize(columns));
  const Order order = mergeInnermost(inMemoryOrder(others, offset, sizes), {offset});
  return Matrices{order.rows, order.columns, columns, crossing};
}

/// The rows or the columns, and those of them that a task has.
struct Side {
  Exprs axes;
  cpu::Share share;
};

void transposeThroughScratch(Builder& b, const Problem& problem, const Exprs& crossing,
                             const Point& matrix, const Side& down, const Side& across,
                             int64_t height, int64_t width) {
  const int64_t pitch = cpu::pitchFor(problem.target, ElementType::Float32, width);
  const auto at = [&](const Expr& row, const Expr& column) {
    return matrix.within(down.axes, down.share.first + row)
        .within(across.axes, across.share.first + column);
  };
  const auto place = [&](const Expr& row, const Expr& column) { return row * pitch + column; };

  std::vector<int> copies;
  for (const Expr& read : crossing) {
    copies.push_back(b.scratch(read.type(), height * pitch));
    cpu::copyToScratch(b, problem.target, copies.back(), down.share.count, across.share.count, true,
                       place,
                       [&](const Expr& row, const Expr& column) { return at(row, column)(read); });
  }
  // Transposes of 10 to 25 MB gain up to 39% from prefetching, on Zen 5.
  const bool isLarge = sizeOf(across.axes, problem.sizes) > width &&
                       sizeOf(problem.stage.axes, problem.sizes) * 4 > problem.target.level2Bytes;
  Exprs prefetched = isLarge ? crossing : Exprs();
  std::erase_if(prefetched, [](const Expr& it) {
    return it.op() != Op::Load || has(it.operand(0), Op::Load) ||
           has(it.operand(0), Op::CheckedIndex);
  });
  b.loop(down.share.count, [&](const Expr& row) {
    // The processor cannot follow so many short runs, so each row asks for a part of the next
    // block.
    for (const Expr& read : prefetched) {
      for (int64_t part = 0; part < width / lineElements; ++part) {
        const Expr line = row * (width / lineElements) + part, lines = height / lineElements;
        b.prefetch(read.id(),
                   at(line % lines * lineElements, width + line / lines)(read.operand(0)));
      }
    }
    sweepVectors(b, problem.target, across.share.count, 16,
                 [&](const Expr& column, const Expr& mask, auto&) {
                   Point point = at(row, column).onlyIf(mask);
                   for (size_t n = 0; n < copies.size(); ++n)
                     point = point.with(crossing[n], b.load(copies[n], place(row, column)));
                   for (const Output& output : problem.stage.outputs) storeOutput(b, output, point);
                 });
  });
}

/// The same without a copy, where one side has this short `length`: a tile has all of it, by a
/// vector of the other.
void shuffle(Builder& b, const Problem& problem, const Point& matrix, const Exprs& shortSide,
             int64_t length, const Side& longSide) {
  const Expr count = countOf(shortSide);
  // Offsets must show their strides. The loops' own axes keep their extents.
  const auto fixed = [&](const Expr& it) {
    const Exprs axes = collect(it, Op::Axis);
    return count.integer() ? it : substitute(it, joined({axes, {count}}), joined({axes, {length}}));
  };
  const auto [i, lane] = b.arange(length, problem.target.vectorBytes / 4);
  sweep(b, longSide.share.count, lane, [&](const Expr& position, const Expr& mask) {
    const Point point = matrix.within(shortSide, i)
                            .within(longSide.axes, longSide.share.first + position)
                            .onlyIf(mask);
    for (const Output& output : problem.stage.outputs)
      b.store(output.buffer, fixed(point(output.offset)), fixed(point(output.value)), mask);
  });
}

Program transpose(const Problem& problem, const Matrices& matrices) {
  const auto& [stage, target, sizes] = problem;
  const Expr rows = countOf(matrices.rows), columns = countOf(matrices.columns);
  const auto side = [&](const Expr& count, int64_t other) {
    return roundUp(std::min(mostOf(count, sizes), blockElements / other), 16);
  };
  const int64_t width = side(columns, std::min(side(rows, 1), blockSide));
  const int64_t height = side(rows, width);

  Builder b(stage, fmt::format("transpose_{}x{}", height, width));
  const Exprs task =
      b.tasks({countOf(matrices.batch), ceilDivide(rows, height), ceilDivide(columns, width)});
  const Point matrix = Point().within(matrices.batch, task[0]);
  const Side down{matrices.rows, {rows, height, task[1]}},
      across{matrices.columns, {columns, width, task[2]}};

  // Shuffles are fixed, so a symbol that is small gets code for each of its short values.
  const bool fewRows = mostOf(rows, sizes) < mostOf(columns, sizes);
  const Expr& count = fewRows ? rows : columns;
  const int64_t most = mostOf(count, sizes);
  const bool isSmall = count.integer() || (count.op() == Op::Symbol && most <= 16);
  const int64_t shuffled = !isSmall ? 0 : fewRows ? mostShuffledRows : mostShuffledColumns;
  for (int64_t length = 1; length <= std::min(most, shuffled); ++length) {
    b.when(equal(count, length), [&] {
      shuffle(b, problem, matrix, (fewRows ? down : across).axes, length, fewRows ? across : down);
    });
  }
  b.when(boolean(most > shuffled) & (count > shuffled), [&] {
    transposeThroughScratch(b, problem, matrices.crossing, matrix, down, across, height, width);
  });
  return b.finish(sizes);
}

}  // namespace

Candidates cpuPointwiseCandidates(const Problem& problem) {
  if (Candidates phases = cpu::interleaving(problem); !phases.empty()) return phases;
  const auto matrices = matricesOf(problem);
  const auto isShort = [&](const Exprs& side) {
    return sizeOf(side, problem.sizes) <= mostShuffledColumns;
  };
  if (!matrices || (isShort(matrices->rows) && isShort(matrices->columns)))
    return pointwiseCandidates(problem);
  return {[=] { return transpose(problem, *matrices); }};
}

}  // namespace smalti::internal::codegen
