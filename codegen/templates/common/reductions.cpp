// Chains of reductions. Either each lane works through a row of its own, as suits pooling, or the
// lanes share rows, as suits norms and long sums.

#include "codegen/templates/common/reductions.h"

#include <algorithm>
#include <bit>

#include "codegen/templates/common/traversal.h"
#include "ops/expr/expr_walk.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// Rows, or their innermost axes, are unrolled up to this length, which puts all their loads in
/// flight at once.
constexpr int64_t longestUnrolledRow = 16;
/// A CPU takes every fourth element out of whole vectors.
constexpr int64_t longestShuffledRow = 4;
/// In elements, which fill half of a CPU's second-level cache.
constexpr int64_t mostParked = 65536;
/// A lane adds up a longer row in blocks of this length: added one by one, 4,099 exponentials were
/// off by 2e-5.
constexpr int64_t longestRunningSum = 256;
/// The elements of a row that one GPU thread can keep in registers for several passes.
constexpr int64_t residentPerThread = 32;

/// The elements that a GPU thread loads together, and the shortest row that is worth aligning.
constexpr int64_t alignedRun = 8, shortestAlignedRow = 256;

const Reductions& anchorOf(const Stage& stage) { return std::get<Reductions>(stage.anchor); }

bool isAlongRow(const Stage& stage, const Output& output) {
  return containsAny(output.offset, anchorOf(stage).inner);
}

Exprs expressionsOf(const Stage& stage) {
  Exprs roots;
  for (const auto& step : anchorOf(stage).steps) roots.push_back(step.body);
  for (const Output& output : stage.outputs) roots.push_back(output.value);
  return roots;
}

Expr identityTile(Builder& b, const Exprs& axes, const Reductions::Step& step) {
  Expr total = b.tile(axes, step.body.type());
  b.assign(total, identityOf(step.combiner, step.body.type()));
  return total;
}

struct Schedule {
  int64_t rows;
  int64_t width;  ///< Of a tile, along a row
  int warps;
  bool rowsAdjacent;  ///< Neighbours in memory lie in different rows
};

/// A task takes a tile of rows, whose lanes share each row.
class AcrossLanes {
 public:
  AcrossLanes(const Problem& problem, const Exprs& outer, const Exprs& inner,
              const Schedule& schedule)
      : problem_(problem),
        inner_(inner),
        schedule_(schedule),
        longest_(sizeOf(inner, problem.sizes)),
        resident_(problem.target.isGpu() && longest_ <= schedule.width),
        outputs_(problem.stage.outputs),
        runs_{{}, inner},
        b_(problem.stage,
           fmt::format("reduce_{}x{}_w{}", schedule.rows, schedule.width, schedule.warps),
           {schedule.warps}) {
    const Expr task = b_.tasks({ceilDivide(countOf(outer), schedule.rows)})[0];
    tile_ = schedule.rowsAdjacent ? b_.arange(schedule.width, schedule.rows)
                                  : b_.arange(schedule.rows, schedule.width);
    i_ = tile_[schedule.rowsAdjacent ? 1 : 0];
    j_ = tile_[schedule.rowsAdjacent ? 0 : 1];
    row_ = Point().at(outer, task * schedule.rows + i_);

    Exprs reads = nodesOf(expressionsOf(problem.stage), Op::Load);
    std::erase_if(reads, [&](const Expr& read) { return !containsAny(read, inner); });
    head_ = headOf(reads);
    if (head_.defined()) parts_.push_back(edges());
    if (resident_)
      parts_.push_back(head_.defined() ? aligned(j_)
                                       : Part{row_.at(inner, j_), j_ < countOf(inner)});
    for (Part& part : parts_) part.point = keepLoads(b_, problem.stage, reads, part.point);
    // A CPU takes a row in runs, such as a group norm's channels, so as not to divide in every
    // lane.
    const Order runs =
        mergeInnermost(inner, mapped(reads, [](const Expr& read) { return read.operand(0); }));
    if (!problem.target.isGpu() && sizeOf(runs.columns, problem.sizes) >= 2 * schedule.width)
      runs_ = runs;
  }

  Program write() {
    for (const auto& step : anchorOf(problem_.stage).steps) {
      const Expr total = b_.reduce(step.combiner, partialResults(step), {j_});
      row_ = row_.with(step.result, total);
      for (Part& part : parts_) part.point = part.point.with(step.result, total);
    }
    for (const Output& output : outputs_) {
      if (isAlongRow(problem_.stage, output)) {
        alongRow([&](const Point& point, const Expr&) { storeOutput(b_, output, point); });
      } else {
        storeOutput(b_, output, row_);
      }
    }
    return b_.finish(problem_.sizes);
  }

 private:
  /// A tile of each row's elements.
  struct Part {
    Point point;
    Expr inside;
  };

  /// Rows of an odd or dynamic length start anywhere. A GPU can still load them in vectors, apart
  /// from the few elements at either edge:
  ///
  ///   offset  5 6 7 | 8 ... 15 | 16 ... 23 | 24 25      the head has three elements
  ///
  /// This is the length of the head, if all that is loaded along a row lies alike. Sums of
  /// floats have none, since equal rows would then be added in different orders.
  Expr headOf(const Exprs& reads) const {
    const auto rounds = [](const Reductions::Step& it) {
      return isFloat(it.body.type()) &&
             (it.combiner == Combiner::Sum || it.combiner == Combiner::Product);
    };
    if (std::ranges::any_of(anchorOf(problem_.stage).steps, rounds)) return {};
    if (!problem_.target.isGpu() || schedule_.rowsAdjacent || inner_.size() != 1 || reads.empty() ||
        longest_ < shortestAlignedRow) {
      return {};
    }
    const Expr& offset = reads[0].operand(0);
    const auto liesAlike = [&](const Expr& it) {
      return isPlainLoad(it) && it.operand(0) == offset;
    };
    if (!std::ranges::all_of(reads, liesAlike) || strideOf(offset, inner_[0]) != Expr(1)) return {};
    const Expr start = row_(offset - inner_[0]);
    if (knownMultiple(start) % 4 == 0 && knownMultiple(countOf(inner_)) % 4 == 0) return {};
    return ceilDivide(start, alignedRun) * alignedRun - start;
  }

  Expr alignedLength() const {
    return maximum(countOf(inner_) - head_, 0) / alignedRun * alignedRun;
  }

  Part aligned(const Expr& position) const {
    const Expr inside = position / alignedRun < alignedLength() / alignedRun;
    return {row_.within(inner_, head_ + position).onlyIf(inside), inside};
  }

  Part edges() const {
    const Expr inside = (j_ < 2 * alignedRun) & (j_ < countOf(inner_) - alignedLength());
    return {row_.within(inner_, j_ + where(j_ < head_, 0, alignedLength())).onlyIf(inside), inside};
  }

  /// `afterBlock`, if there is one, follows each block of `longestRunningSum` tiles.
  void alongRow(const std::function<void(const Point&, const Expr& inside)>& body,
                const std::function<void()>& afterBlock = {}) {
    for (const Part& part : parts_) body(part.point, part.inside);
    if (resident_) return;
    const Expr length = countOf(runs_.columns);
    if (head_.defined()) {
      return b_.loop(ceilDivide(length, schedule_.width), [&](const Expr& step) {
        const Part part = aligned(step * schedule_.width + j_);
        body(part.point, part.inside);
      });
    }
    const int64_t block = longestRunningSum * schedule_.width;
    b_.loop(countOf(runs_.rows), [&](const Expr& run) {
      b_.loop(afterBlock ? ceilDivide(length, block) : 1, [&](const Expr& number) {
        const Expr first = number * block;
        sweep(b_, afterBlock ? minimum(length - first, block) : length, j_,
              [&](const Expr& position, const Expr& inside) {
                body(row_.within(runs_.rows, run)
                         .within(runs_.columns, first + position)
                         .onlyIf(inside),
                     inside);
              });
        if (afterBlock) afterBlock();
      });
    });
  }

  /// One for each lane.
  Expr partialResults(const Reductions::Step& step) {
    const Exprs axes{tile_[0], tile_[1]};
    Expr partial = identityTile(b_, axes, step);
    const Expr parked = park(step.body);
    const auto add = [&](Point point, const Expr& inside) {
      if (parked.defined()) {
        point = point.with(step.body, b_.keep(point(step.body)));
        storeOutput(b_, {parked.id(), parked.operand(0), step.body}, point);
      }
      b_.assign(partial, where(inside, combine(step.combiner, partial, point(step.body)), partial));
    };
    // A GPU has so many lanes that none has a long sum.
    if (problem_.target.isGpu() || step.combiner != Combiner::Sum || !isFloat(step.body.type()) ||
        longest_ <= longestRunningSum * schedule_.width) {
      alongRow(add);
      return partial;
    }
    Expr blocks = identityTile(b_, axes, step);
    alongRow(add, [&] {
      b_.assign(blocks, blocks + partial);
      b_.assign(partial, 0);
    });
    return blocks;
  }

  /// A CPU keeps a softmax's exponentials in scratch memory, from which the outputs then load them.
  /// Gives that Load, if `term` is worth it.
  Expr park(const Expr& term) {
    const auto uses = [&](const Output& it) {
      return isAlongRow(problem_.stage, it) && contains(it.value, term);
    };
    if (problem_.target.isGpu() || term.op() != Op::Exp || schedule_.rows * longest_ > mostParked ||
        std::ranges::none_of(outputs_, uses)) {
      return {};
    }
    Expr parked = b_.load(
        b_.scratch(term.type(), schedule_.rows * longest_),
        schedule_.rowsAdjacent ? flat(inner_) * schedule_.rows + i_ : i_ * longest_ + flat(inner_));
    for (Output& output : outputs_) {
      if (uses(output)) output.value = substitute(output.value, {term}, {parked});
    }
    return parked;
  }

  const Problem& problem_;
  Exprs inner_;
  Schedule schedule_;
  int64_t longest_;
  bool resident_;  ///< Whether a row stays in registers
  std::vector<Output> outputs_;
  Order runs_;
  Builder b_;
  std::array<Expr, 2> tile_;
  Expr i_, j_;  ///< The tile's axes: over the rows, and along them
  Point row_;
  Expr head_;
  std::vector<Part> parts_;  ///< Those that stay in registers
};

int64_t powerOfTwoAbove(int64_t count) { return std::bit_ceil<uint64_t>(count); }

/// Four vectors are in flight, of one row or of several.
Schedule cpuSchedule(const Target& target, int64_t length) {
  const int64_t width = std::min<int64_t>(powerOfTwoAbove(length), target.vectorBytes);
  return {std::min<int64_t>(target.vectorBytes / width, 4), width, 1, false};
}

/// For rows that lie interleaved. A few would leave a vector across them nearly empty, so its lanes
/// run along each row, whose elements are shuffled out of whole vectors.
Schedule cpuInterleavedSchedule(const Target& target, int64_t rows) {
  if (rows > longestShuffledRow) return {rows, 8, 1, true};
  return {rows, target.vectorBytes / 4, 1, false};
}

std::vector<Schedule> gpuSchedules(const Target& target, int64_t rows, int64_t length,
                                   bool rowsAdjacent, bool storesRows) {
  const int64_t most = std::min(512, target.largestBlock);
  std::vector<Schedule> found;
  const auto add = [&](int64_t height, int64_t width, int64_t threads) {
    found.push_back({height, width, static_cast<int>(threads / target.warpThreads), rowsAdjacent});
  };
  if (rowsAdjacent) {
    // The widest tile that still makes a block for each processor, and its neighbours.
    const int64_t best = std::clamp<int64_t>(powerOfTwoAbove(rows / target.processors) / 2, 8, 32);
    for (const int64_t height : {best, best == 8 ? 16 : best / 2}) {
      const int64_t threads = std::clamp<int64_t>(powerOfTwoAbove(length * height / 32), 128, most);
      add(height, std::min(threads * 32 / height, powerOfTwoAbove(length)), threads);
    }
    return found;
  }
  const int64_t fewest =
      std::min<int64_t>(powerOfTwoAbove(divideUp(length, residentPerThread)), most);
  const int64_t perRow =
      std::max(fewest, std::min<int64_t>(powerOfTwoAbove(divideUp(length, 8)), 4));
  const bool scarce = rows * perRow < target.processors * 128;
  for (const int64_t threads : {std::min<int64_t>(perRow * 2, most), perRow}) {
    const int64_t unit = length >= threads * 8 && length % (threads * 4) != 0 ? 8 : 4;
    const int64_t width = std::min(
        roundUp(length, threads * std::min(unit, powerOfTwoAbove(divideUp(length, threads)))),
        threads * residentPerThread);
    for (const int64_t least : {scarce ? 32 : 128, scarce ? 128 : 256}) {
      const int64_t block = std::max<int64_t>({threads, least, target.warpThreads});
      add(block / threads, width, block);
    }
  }
  // Many rows that are only read go twice as fast on an H100 with few threads each, in large
  // blocks.
  if (!storesRows && !scarce) std::ranges::reverse(found);
  // Rows that are also stored gain up to a half, once they take several warps: an SM then holds
  // more.
  if (storesRows && !scarce && perRow > target.warpThreads)
    std::rotate(found.begin(), found.begin() + 2, found.end());
  return found;
}

/// The least or greatest of some positions, as an arg-max takes, is found in 32 bits if they fit.
Problem withNarrowPositions(Problem problem) {
  for (auto& step : std::get<Reductions>(problem.stage.anchor).steps) {
    if (step.body.op() != Op::Cast || step.body.type() != ElementType::Int64) continue;
    const Expr position = step.body.operand(0);
    const bool selects = step.combiner == Combiner::Minimum || step.combiner == Combiner::Maximum;
    if (!selects || position.type() != ElementType::Index ||
        !isTrue(countOf(anchorOf(problem.stage).inner) > 0)) {
      continue;
    }
    const Bounds bounds = boundsWithin(position, problem.sizes);
    if (bounds.low < INT32_MIN || bounds.high > INT32_MAX) continue;
    const Expr wide = step.result, narrow = variable(wide.id(), ElementType::Int32);
    forEachExpression(problem.stage, [&](Expr& root) {
      root = substitute(root, {wide}, {cast(narrow, ElementType::Int64)});
    });
    step = {step.combiner, cast(position, ElementType::Int32), narrow};
  }
  return problem;
}

}  // namespace

void reduceInEachLane(Builder& b, const Stage& stage, const Exprs& inner, Point row,
                      const Exprs& lanes, bool isLong, int64_t ahead) {
  const Expr length = countOf(inner);
  auto first = inner.end();
  while (first != inner.begin() &&
         countOf({first - 1, inner.end()}).integer().value_or(INT64_MAX) <= longestUnrolledRow) {
    --first;
  }
  const Exprs looped(inner.begin(), first), unrolled(first, inner.end());
  const auto loopAlongRow = [&](const std::function<void(const Point&)>& body) {
    if (ahead == 1 || !isTrue(length <= longestShuffledRow) || !looped.empty())
      return b.loop(length, [&](const Expr& position) { body(row.within(inner, position)); });
    // A GPU's thread then stores its rows as vectors.
    for (int64_t position = 0; position < length.integer(); ++position)
      body(row.within(inner, position));
  };
  for (const auto& step : anchorOf(stage).steps) {
    // Combines into `total` the `count` groups of `size` elements that `pointOf` places.
    const auto fold = [&](const Expr& total, const Expr& count, int64_t size, const auto& pointOf) {
      b.loop(count, [&](const Expr& group) {
        Expr value = total;
        for (int64_t member = 0; member < size; ++member)
          value = combine(step.combiner, value, pointOf(group, member)(step.body));
        b.assign(total, value);
      });
    };
    const auto foldPart = [&](const Expr& total, const Expr& first, const Expr& count) {
      fold(total, count / ahead, ahead, [&](const Expr& group, int64_t member) {
        return row.within(inner, first + group * ahead + member);
      });
      fold(total, count % ahead, 1, [&](const Expr& rest, int64_t) {
        return row.within(inner, first + count / ahead * ahead + rest);
      });
    };
    const Expr total = identityTile(b, lanes, step);
    if (isLong && step.combiner == Combiner::Sum && isFloat(step.body.type())) {
      b.loop(ceilDivide(length, longestRunningSum), [&](const Expr& block) {
        const Expr first = block * longestRunningSum, partial = identityTile(b, lanes, step);
        foldPart(partial, first, minimum(length - first, longestRunningSum));
        b.assign(total, total + partial);
      });
    } else if (unrolled.empty()) {
      foldPart(total, 0, length);
    } else {
      fold(total, countOf(looped), *countOf(unrolled).integer(),
           [&](const Expr& outer, int64_t position) {
             return row.within(looped, outer).within(unrolled, position);
           });
    }
    row = row.with(step.result, total);
  }
  for (const Output& output : stage.outputs) {
    if (isAlongRow(stage, output)) {
      loopAlongRow([&](const Point& point) { storeOutput(b, output, point); });
    } else {
      storeOutput(b, output, row);
    }
  }
}

Candidates reductionCandidates(const Problem& given) {
  const Problem problem = withNarrowPositions(given);
  const auto& [stage, target, sizes] = problem;
  // The access that moves most data decides the order: one that runs along the rows.
  Exprs offsets = loadOffsets(stage, expressionsOf(stage));
  for (const Output& output : stage.outputs) offsets.push_back(output.offset);
  std::stable_partition(offsets.begin(), offsets.end(), [&](const Expr& offset) {
    return containsAny(offset, anchorOf(problem.stage).inner);
  });
  const Exprs outer = inMemoryOrder(stage.axes, offsets[0], sizes);
  const Exprs inner = inMemoryOrder(anchorOf(stage).inner, offsets[0], sizes);
  const int64_t rows = sizeOf(outer, sizes);
  const int64_t length = sizeOf(inner, sizes);
  // A long window has more taps to fill a CPU's vectors with than it has places.
  const bool isLongWindow =
      !target.isGpu() && !outer.empty() && !inner.empty() &&
      firstStep(offsets[0], inner.back(), sizes) == 1 &&
      sizeOf({inner.back()}, sizes) > std::max(sizeOf({outer.back()}, sizes), longestUnrolledRow);
  const bool rowsAdjacent =
      !outer.empty() && firstStep(offsets[0], outer.back(), sizes) == 1 && !isLongWindow;

  // With a vector of rows or less, a CPU would wait for each step of one chain.
  const int64_t neighbours =
      rowsAdjacent ? outer.back().extent().integer().value_or(INT64_MAX) : INT64_MAX;
  const bool enoughRows = target.isGpu()
                              ? rows >= int64_t{target.processors} * 2048
                              : neighbours > target.vectorBytes / 4 ||
                                    mergeInnermost(outer, {offsets[0]}).columns.size() > 1;
  const bool storesRows = std::ranges::any_of(
      stage.outputs, [&](const Output& it) { return isAlongRow(problem.stage, it); });
  // A CPU's lanes would have to gather the elements of such rows, and a GPU's to scatter them.
  const bool liesApart = (!target.isGpu() || storesRows) && !rowsAdjacent &&
                         length > longestShuffledRow &&
                         firstStep(offsets[0], inner.back(), sizes) == 1 &&
                         mergeInnermost(inner, {offsets[0]}).rows.empty();
  // Lanes that shared a window would each divide to find their place in it.
  const bool isWindow = target.isGpu() && inner.size() > 1 && rows >= target.processors * 256 &&
                        isTrue(countOf(mergeInnermost(inner, {offsets[0]}).columns) <= 8);
  if ((length <= longestUnrolledRow && !liesApart) || (rowsAdjacent && enoughRows) || isWindow) {
    // Beside a long row, what is loaded or stored once has no say in the order.
    if (target.isGpu() && length > longestUnrolledRow && containsAny(offsets[0], inner))
      std::erase_if(offsets, [&](const Expr& it) { return !containsAny(it, inner); });
    return traversals(problem, "reduce_lanes", offsets, std::max<int64_t>(length, 1),
                      [=](Builder& b, const Point& point, const Exprs& lanes) {
                        reduceInEachLane(b, problem.stage, inner, point, lanes,
                                         length > longestRunningSum,
                                         problem.target.isGpu() ? 8 : 1);
                      });
  }
  const std::vector<Schedule> schedules =
      target.isGpu() ? gpuSchedules(target, rows, length, rowsAdjacent, storesRows)
                     : std::vector{rowsAdjacent ? cpuInterleavedSchedule(target, neighbours)
                                                : cpuSchedule(target, length)};
  Candidates found;
  for (const Schedule& schedule : schedules) {
    found.push_back([=] { return AcrossLanes(problem, outer, inner, schedule).write(); });
  }
  return found;
}

}  // namespace smalti::internal::codegen
