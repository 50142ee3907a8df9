#include "codegen/templates/common/traversal.h"

#include <algorithm>
#include <bit>

#include "codegen/llvm/expand_math.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// Merges no more axes than fill two vectors if a condition, such as a padding's, would then divide
/// in every lane.
Order orderOnCpu(const Problem& problem, const Exprs& axes, Exprs offsets) {
  const Order widest = mergeInnermost(axes, offsets);
  Stage stage = problem.stage;
  forEachExpression(stage, [&](Expr& root) {
    for (const Expr& test : collect(root, Op::Less)) {
      if (test.operand(0).type() == ElementType::Index)
        offsets.push_back(test.operand(1) - test.operand(0));
    }
  });
  auto first = axes.end() - std::ssize(mergeInnermost(axes, offsets).columns);
  while (axes.end() - first < std::ssize(widest.columns) &&
         sizeOf({first, axes.end()}, problem.sizes) < problem.target.vectorBytes / 2 &&
         countOf({first, axes.end()}).integer()) {
    --first;
  }
  return {{axes.begin(), first}, {first, axes.end()}};
}

/// Whether neighbouring lanes take their elements at a stride, by indices from data, or by dividing
/// by a size.
bool gathers(const Order& order, const Exprs& offsets) {
  const Expr column = axis(-1, countOf(order.columns));
  const Point point = Point().within(order.columns, column);
  return std::ranges::any_of(mapped(offsets, point), [&](const Expr& offset) {
    if (const std::optional<Expr> stride = strideOf(offset, column))
      return !column.extent().integer() && stride->bounds().low > 1;
    return anyNode(offset, [&](const Expr& node) {
      const bool divides = node.op() == Op::FloorDivide || node.op() == Op::Modulo;
      return (node.op() == Op::CheckedIndex || (divides && !node.operand(1).integer())) &&
             contains(node, column);
    });
  });
}

int64_t mathFunctionsIn(const Stage& stage) {
  int64_t functions = 0;
  forEachNode(mapped(stage.outputs, &Output::value),
              [&](const Expr& node) { functions += ir::isMathFunction(node.op()); });
  return functions;
}

/// Whether the elements are so few that unrolling would save under a microsecond of a run, and yet
/// take five times as long to compile. A short body stays unrolled in a small bucket, where it can
/// then share the large buckets' program.
bool isCold(const Problem& problem) {
  constexpr int64_t mostElements = 256, longChain = 4;
  const Expr elements = countOf(problem.stage.axes);
  return mostOf(elements, problem.sizes) <= mostElements &&
         ((!elements.integer() && elements.bounds().high <= mostElements) ||
          mathFunctionsIn(problem.stage) >= longChain);
}

Program onCpu(const Problem& problem, const std::string& name, const Order& order,
              const Exprs& offsets, int64_t cost, const PointWork& work) {
  const Expr rows = countOf(order.rows);
  const Expr columns = countOf(order.columns);
  const int64_t length = mostOf(columns, problem.sizes);
  const int64_t vector = problem.target.vectorBytes / 4;
  // The prefetcher follows fewer rows than this, so a point that reads more takes a long run of
  // each.
  constexpr int64_t manyRows = 64;
  // Many rows that are shorter than a vector are worth narrower code. With very many, the bounds of
  // a dynamic band would ask for wide indices.
  constexpr int64_t longestNarrowRow = 4, mostBandedElements = 1 << 29, taskElements = 8192;
  const bool suitsAnyLength =
      !columns.integer() && cost < manyRows &&
      (rows == 1 ||
       (length > longestNarrowRow &&
        mostOf(rows, problem.sizes) <= mostBandedElements / roundUp(length, taskElements)));
  const int64_t longest = suitsAnyLength ? columns.bounds().high : length;
  int64_t vectors = cost >= manyRows ? problem.target.vectorRegisters / 2 : 4;
  while (!suitsAnyLength && vectors > 2 && length % (vectors * vector) != 0) vectors /= 2;
  const bool cold = cost == 1 && isCold(problem);
  // The processor overlaps successive gathers and divisions without unrolling, but not chains.
  if (cold || (cost == 1 && mathFunctionsIn(problem.stage) == 0 && gathers(order, offsets)))
    vectors = 1;
  const int64_t width =
      std::min<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(longest, 1)), vectors * vector);
  // A task takes a few microseconds: long enough to hide the cost of handing it out.
  const int64_t span = roundUp(divideUp(taskElements, cost), width);
  const Expr band = rows == 1        ? Expr(1)
                    : suitsAnyLength ? maximum(span / maximum(columns, 1), 1)
                                     : Expr(std::bit_floor<uint64_t>(divideUp(span, length)));

  Builder b(problem.stage, name);
  const Expr pieces = longest <= span ? Expr(1) : ceilDivide(columns, span);
  const Exprs task = b.tasks({ceilDivide(rows, band), pieces});
  const Expr count = longest <= span ? columns : minimum(span, columns - task[1] * span);
  // The minimum changes nothing, but tells how large an index can be.
  const Expr firstRow = band.integer() ? task[0] * band : minimum(task[0] * band, rows);
  b.loop(minimum(band, rows - firstRow), [&](const Expr& row) {
    const auto body = [&](const Expr& column, const Expr& mask, const Expr& lane) {
      Point point =
          Point().within(order.rows, firstRow + row).within(order.columns, task[1] * span + column);
      point.valid = mask;
      work(b, point, {lane});
    };
    if (!cold || knownMultiple(count) % width == 0)
      return sweepVectors(b, problem.target, count, width, body);
    // Every vector is masked, so that the chain is compiled once.
    const Expr lane = b.arange(width);
    b.loop(ceilDivide(count, width),
           [&](const Expr& step) { body(step * width + lane, step * width + lane < count, lane); });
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

bool crosses(const Expr& offset, const Exprs& axes, const SymbolValues& sizes) {
  if (axes.size() < 2) return false;
  // An interleaving may take no step from the first position to the second.
  const Expr &last = axes.back(), later = substitute(offset, {last}, {last + 1});
  return std::max(firstStep(offset, last, sizes), firstStep(later, last, sizes)) > 4 &&
         firstStep(offset, inMemoryOrder(axes, offset, sizes).back(), sizes) == 1;
}

void sweepVectors(Builder& b, const Target& target, const Expr& count, int64_t width,
                  const std::function<void(const Expr&, const Expr&, const Expr&)>& body) {
  const Expr whole = count / width, rest = count % width;
  const Expr lane = b.arange(width);
  b.loop(whole, [&](const Expr& step) { body(step * width + lane, boolean(true), lane); });
  if (rest == 0) return;
  const Expr tail =
      b.arange(rest.integer().value_or(std::min<int64_t>(width, target.vectorBytes / 4)));
  b.loop(ceilDivide(rest, tail.extent()), [&](const Expr& step) {
    const Expr position = step * tail.extent() + tail;
    body(whole * width + position, position < rest, tail);
  });
}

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
    return {[=] {
      return onCpu(problem, name, orderOnCpu(problem, axes, offsets), offsets, cost, work);
    }};
  }

  // Where one access is contiguous along the last axis and another is not, a tile must be wide in
  // both directions for both to use whole sectors of memory.
  const auto crossing = std::ranges::find_if(
      offsets, [&](const Expr& it) { return crosses(it, axes, problem.sizes); });
  constexpr int64_t fewestColumns = 16;
  Order order{{}, axes};
  if (crossing != offsets.end()) {
    order = mergeInnermost(axes, offsets);
    const Expr along = inMemoryOrder(axes, *crossing, sizes).back();
    while (sizeOf(order.columns, sizes) < fewestColumns && !order.rows.empty() &&
           order.rows.back() != along) {
      order.columns.insert(order.columns.begin(), order.rows.back());
      order.rows.pop_back();
    }
    order.rows = inMemoryOrder(order.rows, *crossing, sizes);
  }
  // Along one flat axis, a thread divides to find its row: once for each run, if that stays in the
  // row. By a dynamic length, it is too slow to do so for each element.
  const Order inRows = mergeInnermost(axes, offsets);
  const bool divides = crossing == offsets.end() && !inRows.rows.empty() &&
                       !countOf({axes.begin() + 1, axes.end()}).integer() &&
                       knownMultiple(countOf(inRows.columns)) % 8 != 0 &&
                       sizeOf(inRows.columns, sizes) >= 2 * fewestColumns;
  if (divides) order = inRows;

  // Long runs make wide accesses, but a small kernel needs all the threads that it can get, and
  // more of them if each waits for memory many times in turn.
  const int64_t threads = int64_t{target.processors} * (cost > 16 ? 1024 : 128);
  const int64_t filling = std::max<int64_t>(sizeOf(axes, sizes) / threads, 1);
  const int64_t columns = std::bit_ceil<uint64_t>(sizeOf(order.columns, sizes));
  const int64_t best = std::min<int64_t>({8, columns, int64_t(std::bit_floor<uint64_t>(filling))});
  const int64_t rows = std::bit_ceil<uint64_t>(sizeOf(order.rows, sizes));
  // An H100 starts a block only every 1.3 ns, which is longer than its L2 cache takes to serve a
  // few accesses of four warps. Eight are then up to a third faster.
  const bool isLight = cost == 1 && best == 8 && filling >= 4 * best && offsets.size() <= 4;
  Candidates found;
  for (const int64_t run : {best, best == 8 ? 4 : std::min(best * 2, columns)}) {
    for (const int warps : {isLight ? 8 : 4, isLight ? 4 : 8}) {
      const int64_t across = std::max(warps * target.warpThreads / rows,
                                      std::min<int64_t>(divides ? 16 : 4, columns / run));
      found.push_back([=] { return onGpu(problem, name, order, run, across, warps, work); });
    }
  }
  return found;
}

}  // namespace smalti::internal::codegen
