#include "codegen/templates/common/traversal.h"

#include <algorithm>
#include <bit>

#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// The kernel's axes as a matrix whose columns are neighbours in memory.
struct Order {
  Exprs rows;
  Exprs columns;
};

/// Takes as columns as many of the innermost axes as every offset treats as one.
Order mergeInnermost(const Exprs& axes, const Exprs& offsets) {
  const auto actAsOne = [&](const Exprs& columns) {
    const Expr position = axis(-1, countOf(columns));
    const Point point = Point().within(columns, position);
    return std::all_of(offsets.begin(), offsets.end(),
                       [&](const Expr& offset) { return strideOf(point(offset), position); });
  };
  auto first = axes.end() - (axes.empty() ? 0 : 1);
  while (first != axes.begin() && actAsOne({first - 1, axes.end()})) --first;
  return {{axes.begin(), first}, {first, axes.end()}};
}

Program onCpu(const Problem& problem, const std::string& name, const Order& order, int64_t cost,
              const PointWork& work) {
  const Expr rows = countOf(order.rows);
  const Expr columns = countOf(order.columns);
  const int64_t length = mostOf(columns, problem.sizes);
  const int64_t vector = problem.target.vectorBytes / 4;
  const int64_t width = std::min<int64_t>(std::bit_ceil<uint64_t>(length),
                                          length % (4 * vector) == 0 ? 4 * vector : 2 * vector);
  // A task takes a few microseconds: long enough to hide the cost of handing it out.
  const int64_t span = roundUp(divideUp(8192, cost), width);
  const int64_t band = std::bit_floor<uint64_t>(divideUp(span, length));

  Builder b(problem.stage, name);
  const Expr pieces = length <= span ? Expr(1) : ceilDivide(columns, span);
  const Exprs task = b.tasks({ceilDivide(rows, band), pieces});
  const Expr lane = b.arange(width);
  const Expr count = length <= span ? columns : minimum(span, columns - task[1] * span);
  b.loop(minimum(band, rows - task[0] * band), [&](const Expr& row) {
    sweep(b, count, lane, [&](const Expr& column, const Expr& mask) {
      Point point = Point()
                        .within(order.rows, task[0] * band + row)
                        .within(order.columns, task[1] * span + column);
      point.valid = mask;
      work(b, point, {lane});
    });
  });
  return b.finish(problem.sizes);
}

/// Each thread takes `run` neighbouring columns, and a block a tile `across` runs wide.
Program onGpu(const Problem& problem, const std::string& name, const Order& order, int64_t run,
              int64_t across, int warps, const PointWork& work) {
  const int64_t height = warps * problem.target.warpThreads / across;
  const int64_t width = run * across;
  Builder b(problem.stage, fmt::format("{}_{}x{}_w{}", name, height, width, warps), {warps});
  const Exprs task =
      b.tasks({ceilDivide(countOf(order.rows), height), ceilDivide(countOf(order.columns), width)});
  const auto [i, j] = b.arange(height, width);
  work(b, Point().at(order.rows, task[0] * height + i).at(order.columns, task[1] * width + j),
       {i, j});
  return b.finish(problem.sizes);
}

}  // namespace

void sweep(Builder& b, const Expr& count, const Expr& lane,
           const std::function<void(const Expr&, const Expr&)>& body) {
  const Expr& width = lane.extent();
  b.loop(count / width, [&](const Expr& step) { body(step * width + lane, boolean(true)); });
  b.when(count % width > 0, [&] { body(count / width * width + lane, lane < count % width); });
}

Candidates traversals(const Problem& problem, const std::string& name, const Exprs& offsets,
                      int64_t cost, const PointWork& work) {
  const auto& [stage, target, sizes] = problem;
  const Exprs axes = inMemoryOrder(stage.axes, offsets.front(), sizes);
  if (!target.isGpu()) {
    return {[=] { return onCpu(problem, name, mergeInnermost(axes, offsets), cost, work); }};
  }

  // Where one access is contiguous along the last axis and another is not, a tile must be wide in
  // both directions for both to use whole sectors of memory.
  const auto crosses = [&](const Expr& offset) {
    return axes.size() > 1 && firstStep(offset, axes.back(), sizes) > 4 &&
           firstStep(offset, inMemoryOrder(axes, offset, sizes).back(), sizes) == 1;
  };
  const auto crossing = std::find_if(offsets.begin(), offsets.end(), crosses);
  Order order{{}, axes};
  if (crossing != offsets.end()) {
    order = mergeInnermost(axes, offsets);
    order.rows = inMemoryOrder(order.rows, *crossing, sizes);
  }

  // Long runs make wide accesses, but a small kernel needs all the threads that it can get.
  const int64_t filling = std::max<int64_t>(sizeOf(axes, sizes) / (target.processors * 128), 1);
  const int64_t columns = std::bit_ceil<uint64_t>(sizeOf(order.columns, sizes));
  const int64_t best = std::min<int64_t>({8, columns, int64_t(std::bit_floor<uint64_t>(filling))});
  Candidates found;
  for (const int64_t run : {best, best == 8 ? 4 : std::min(best * 2, columns)}) {
    for (const int warps : {4, 8}) {
      const int64_t across =
          order.rows.empty() ? warps * target.warpThreads : std::min<int64_t>(4, columns / run);
      found.push_back([=] { return onGpu(problem, name, order, run, across, warps, work); });
    }
  }
  return found;
}

}  // namespace smalti::internal::codegen
