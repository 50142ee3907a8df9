// Pointwise work that interleaves phases along its stores, as follows a transposed convolution or a
// pixel shuffle over planes:
//
//   output[x] = input[x % 2][x / 2]
//
// A tile has a vector of each phase, which is a plain load, and the store shuffles them together.
// Where a few channels lie inside x, a vector has those of one pixel instead.

#include <fmt/core.h>

#include <algorithm>

#include "codegen/templates/cpu/common/parts.h"
#include "codegen/templates/cpu/pointwise/interleave.h"

namespace smalti::internal::codegen::cpu {
namespace {

/// A tile keeps a register for each.
constexpr int64_t mostPhases = 8;
/// A task then takes a few microseconds: long enough to hide the cost of handing it out.
constexpr int64_t taskElements = 8192;

/// The stores' axes, outermost first.
struct Lines {
  Exprs lines;
  Expr across;
  Exprs channels;  ///< At most one
};

/// The number of phases along the lines within each of which all of `reads` run on; else zero.
int64_t phasesOf(const Exprs& reads, const Lines& order) {
  const Expr& across = order.across;
  for (const Expr& digit : joined({nodesOf(reads, Op::Modulo), nodesOf(reads, Op::FloorDivide)})) {
    const int64_t phases = digit.operand(1).integer().value_or(INT64_MAX);
    if (phases > mostPhases || !contains(digit, across)) continue;
    const Expr step = axis(-1, ceilDivide(across.extent(), phases));
    const Expr& along = order.channels.empty() ? step : order.channels[0];
    const auto runsOn = [&](const Expr& read) {
      const Expr offset = substitute(read.operand(0), {across}, {step * phases});
      if (!contains(offset, along) || strideOf(offset, along) == 1) return true;
      // One that lies as the stores do must be shuffled apart. That beats a gather, but not the one
      // shuffle that repeats elements, as for a group norm's statistics.
      return digit.op() == Op::Modulo && strideOf(read.operand(0), across) == 1;
    };
    if (std::ranges::all_of(reads, runsOn)) return phases;
  }
  return 0;
}

Program interleave(const Problem& problem, const Lines& order, int64_t phases) {
  const auto& [stage, target, sizes] = problem;
  const auto& [lines, across, channels] = order;
  const int64_t depth = sizeOf(channels, sizes);
  const int64_t lanes = channels.empty() ? target.vectorBytes / 4 : depth;
  const int64_t width = phases * lanes / depth;
  const int64_t length = sizeOf({across}, sizes), span = roundUp(taskElements / depth, width);
  const int64_t band = divideUp(span, length);

  Builder b(stage, fmt::format("interleave_{}", phases));
  const Exprs task = b.tasks(
      {ceilDivide(countOf(lines), band), length <= span ? 1 : ceilDivide(across.extent(), span)});
  const Share down(countOf(lines), band, task[0]);
  const Share part =
      length <= span ? Share(0, across.extent()) : Share(across.extent(), span, task[1]);
  const auto [phase, lane] = b.arange(phases, lanes);
  b.loop(down.count, [&](const Expr& line) {
    const auto store = [&](const Expr& tile, bool isWhole) {
      const Expr position = tile * width + (channels.empty() ? lane * phases : 0) + phase;
      const Point point = Point()
                              .within(lines, down.first + line)
                              .with(across, part.first + position)
                              .within(channels, lane)
                              .onlyIf(isWhole ? boolean(true) : position < part.count);
      for (const Output& output : stage.outputs) storeOutput(b, output, point);
    };
    b.loop(part.count / width, [&](const Expr& tile) { store(tile, true); });
    b.when(part.count % width > 0, [&] { store(part.count / width, false); });
  });
  return b.finish(sizes);
}

}  // namespace

Candidates interleaving(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  const Exprs axes = inMemoryOrder(stage.axes, stage.outputs[0].offset, sizes);
  const auto isDense = [&](const Output& it) { return strideOf(it.offset, axes.back()) == 1; };
  if (axes.empty() || !std::ranges::all_of(stage.outputs, isDense)) return {};
  std::vector<Lines> orders{{{axes.begin(), axes.end() - 1}, axes.back()}};
  // With two vectors of channels, a plain traversal does the same.
  if (axes.size() > 1 &&
      axes.back().extent().integer().value_or(INT64_MAX) < target.vectorBytes / 2)
    orders.push_back({{axes.begin(), axes.end() - 2}, axes[axes.size() - 2], {axes.back()}});
  const Exprs reads = nodesOf(mapped(stage.outputs, &Output::value), Op::Load);
  for (const Lines& order : orders) {
    if (const int64_t phases = phasesOf(reads, order))
      return {[=] { return interleave(problem, order, phases); }};
  }
  return {};
}

}  // namespace smalti::internal::codegen::cpu
