// Pointwise work on a CPU that reads across the direction in which it stores. A task copies a block
// of each such operand into scratch memory, transposed, so that both sides move in long runs.

#include <fmt/core.h>

#include <algorithm>

#include "codegen/templates/common/traversal.h"
#include "codegen/templates/cpu/common/parts.h"

namespace smalti::internal::codegen {
namespace {

/// A block's elements, which fill half of the first-level cache, and the side of a square one.
constexpr int64_t blockElements = 4096, blockSide = 64;
/// A side of up to this many is shuffled in registers.
constexpr int64_t longestShuffledSide = 8;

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
  const Exprs columns = mergeInnermost({down + 1, axes.end()}, straight).columns;
  const Exprs others(axes.begin(), axes.end() - std::ssize(columns));
  const Order order = mergeInnermost(inMemoryOrder(others, offset, sizes), {offset});
  return Matrices{order.rows, order.columns, columns, crossing};
}

Program transpose(const Problem& problem, const Matrices& matrices) {
  const auto& [stage, target, sizes] = problem;
  const Expr rows = countOf(matrices.rows), columns = countOf(matrices.columns);
  const auto side = [&](const Expr& count, int64_t other) {
    return roundUp(std::min(mostOf(count, sizes), blockElements / other), 16);
  };
  const int64_t width = side(columns, std::min(side(rows, 1), blockSide));
  const int64_t height = side(rows, width);
  const int64_t pitch = cpu::pitchFor(target, ElementType::Float32, width);

  Builder b(stage, fmt::format("transpose_{}x{}", height, width));
  const Exprs task =
      b.tasks({countOf(matrices.batch), ceilDivide(rows, height), ceilDivide(columns, width)});
  const cpu::Share down(rows, height, task[1]), across(columns, width, task[2]);
  const auto at = [&](const Expr& row, const Expr& column) {
    return Point()
        .within(matrices.batch, task[0])
        .within(matrices.rows, down.first + row)
        .within(matrices.columns, across.first + column);
  };
  const auto place = [&](const Expr& row, const Expr& column) { return row * pitch + column; };

  std::vector<int> copies;
  for (const Expr& read : matrices.crossing) {
    copies.push_back(b.scratch(read.type(), height * pitch));
    cpu::copyToScratch(b, target, copies.back(), down.count, across.count, true, place,
                       [&](const Expr& row, const Expr& column) { return at(row, column)(read); });
  }
  b.loop(down.count, [&](const Expr& row) {
    sweepVectors(b, target, across.count, 16, [&](const Expr& column, const Expr& mask, auto&) {
      Point point = at(row, column).onlyIf(mask);
      for (size_t n = 0; n < copies.size(); ++n)
        point = point.with(matrices.crossing[n], b.load(copies[n], place(row, column)));
      for (const Output& output : stage.outputs) storeOutput(b, output, point);
    });
  });
  return b.finish(sizes);
}

/// The same without a copy, where one side is short: a tile has all of it, by a vector of the
/// other.
Program shuffle(const Problem& problem, const Exprs& batch, const Exprs& shortSide,
                const Exprs& longSide) {
  const auto& [stage, target, sizes] = problem;
  constexpr int64_t span = 1024;
  Builder b(stage, "transpose_in_registers");
  const Exprs task = b.tasks({countOf(batch), ceilDivide(countOf(longSide), span)});
  const cpu::Share part(countOf(longSide), span, task[1]);
  const auto [i, lane] = b.arange(*countOf(shortSide).integer(), target.vectorBytes / 4);
  const Point matrix = Point().within(batch, task[0]).within(shortSide, i);
  sweep(b, part.count, lane, [&](const Expr& position, const Expr& mask) {
    for (const Output& output : stage.outputs)
      storeOutput(b, output, matrix.within(longSide, part.first + position).onlyIf(mask));
  });
  return b.finish(sizes);
}

}  // namespace

Candidates cpuPointwiseCandidates(const Problem& problem) {
  const auto matrices = matricesOf(problem);
  if (!matrices) return pointwiseCandidates(problem);
  const auto isShort = [&](const Exprs& side) {
    return sizeOf(side, problem.sizes) <= longestShuffledSide;
  };
  const Matrices& it = *matrices;
  if (!isShort(it.rows) && !isShort(it.columns)) return {[=] { return transpose(problem, it); }};
  const Exprs &shortSide = isShort(it.rows) ? it.rows : it.columns,
              &longSide = isShort(it.rows) ? it.columns : it.rows;
  if (isShort(longSide) || !countOf(shortSide).integer()) return pointwiseCandidates(problem);
  return {[=] { return shuffle(problem, it.batch, shortSide, longSide); }};
}

}  // namespace smalti::internal::codegen
