// A Routine of phases, step for step: its locals are scratch, its loops are loops, and each phase
// sweeps tiles over its points. On a CPU the points run along vectors. On a GPU each thread takes a
// point, and the threads that are left over share the terms of its total.
//
// A CPU also runs several tasks in step, as the rows of each tile, if they can share weights.

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "codegen/templates/common/traversal.h"
#include "ops/graph/routine.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::codegen {
namespace {

using Phase = Routine::Phase;

/// Neighbouring terms that a GPU thread takes together: 32 bytes of weights.
constexpr int64_t termRun = 8;
/// On a CPU a local of a dynamic size has room for so many elements, so that small buckets share
/// one program. What a run does not touch costs nothing.
constexpr int64_t roomOfDynamicLocal = 16384;

int64_t widthFor(const Routine::Range& range, const SymbolValues& sizes) {
  return std::bit_ceil<uint64_t>(mostOf(range.axis.extent(), sizes));
}

/// Its first Fold, if it has any.
const Routine::Fold* totalOf(const Phase& phase) {
  return std::get_if<Routine::Fold>(&phase.body.at(0).kind());
}

/// The most threads that any phase could keep busy.
int64_t parallelismOf(const Routine& routine, const SymbolValues& sizes) {
  int64_t most = 1;
  forEachStep(routine.body, [&](const Routine::Step& step) {
    const auto* phase = std::get_if<Phase>(&step.kind());
    if (phase == nullptr) return;
    const Routine::Fold* total = totalOf(*phase);
    const int64_t sharers = total ? divideUp(widthFor(total->range, sizes), termRun) : 1;
    most = std::max(most, widthFor(phase->range, sizes) * sharers);
  });
  return most;
}

/// The bytes of the constants that totals read alike in all the tasks along the last axis, or zero
/// if those tasks take different steps.
int64_t sharedWeightBytes(const Problem& problem, const Routine& routine) {
  const Expr& task = routine.tasks.back();
  const auto isFixed = [&](const Expr& control) {
    return !contains(control, task) && !has(control, Op::Variable);
  };
  bool inStep = true;
  int64_t bytes = 0;
  forEachStep(routine.body, [&](const Routine::Step& step) {
    if (const Routine::Range* range = rangeOf(step)) inStep &= isFixed(range->count);
    if (const auto* when = std::get_if<Routine::When>(&step.kind()))
      inStep &= isFixed(when->condition);
    if (const auto* total = std::get_if<Routine::Fold>(&step.kind())) {
      for (const Expr& read : collect(total->value, Op::Load)) {
        if (!isPackable(problem.stage, read) || contains(read, task)) continue;
        Exprs axes = collect(read, Op::Axis);
        for (const Expr& other : routine.tasks) std::erase(axes, other);
        bytes += sizeOf(axes, problem.sizes) * bytesOf(read.type());
      }
    }
  });
  return inStep ? bytes : 0;
}

/// How many tasks a CPU runs in step.
int64_t membersOf(const Problem& problem, const Routine& routine) {
  const auto& [stage, target, sizes] = problem;
  const int64_t weights = routine.tasks.empty() ? 0 : sharedWeightBytes(problem, routine);
  if (weights == 0) return 1;
  // Each group reads all the weights at each step. From beyond the level 2 cache that takes longer
  // than the arithmetic, so a group is then as large as the registers allow.
  const int64_t most = weights > target.level2Bytes ? target.vectorRegisters / 2 - 2 : 4;
  const int64_t count = sizeOf({routine.tasks.back()}, sizes),
                others = sizeOf(routine.tasks, sizes) / count;
  return divideUp(count, std::max(divideUp(count, most), divideUp(target.processors, others)));
}

/// Successive positions of a range that one statement handles.
struct Lanes {
  Exprs axes;
  Expr position = 0;
  int64_t width = 1;
  Expr member;  ///< The tile axis over tasks that run in step, if several do
};

/// `expr` with those of its reads masked that differ between lanes. The others stay broadcasts.
Expr guardLanes(const Expr& expr, const Lanes& lanes, const Expr& valid) {
  if (isTrue(valid)) return expr;
  return rewrite(expr, [&](const Expr& node) {
    if (node.op() == Op::Divide || node.op() == Op::Remainder)
      return isInteger(node.type()) ? guard(node, valid) : node;
    if (node.op() != Op::Load && node.op() != Op::CheckedIndex) return node;
    if (!containsAny(node, lanes.axes)) return node;
    Exprs operands = node.operands();
    operands.back() = operands.back() & valid;
    return withOperands(node, std::move(operands));
  });
}

class PhaseWriter {
 public:
  PhaseWriter(const Problem& problem, int64_t threads, int64_t members)
      : problem_(problem),
        threads_(threads),
        gpu_(problem.target.isGpu()),
        b_(problem.stage, gpu_ ? fmt::format("routine_t{}", threads) : "routine",
           {gpu_ ? static_cast<int>(threads / problem.target.warpThreads) : 1}),
        members_(members),
        member_(b_.newAxis(members)) {}

  Program write(const Routine& routine) {
    buffers_ = {problem_.stage.outputs[0].buffer};
    b_.keepInOrder(buffers_[0], routine.storesOnce);
    starts_ = {0};
    for (const auto& [type, shape] : routine.locals) {
      int64_t elements = mostOf(shape[0], problem_.sizes);
      if (!gpu_ && members_ == 1)
        elements = std::max(elements, std::min(shape[0].bounds().high, roomOfDynamicLocal));
      buffers_.push_back(b_.scratch(type, members_ * elements));
      starts_.push_back(member_ * elements);
    }
    Shape grid = extentsOf(routine.tasks);
    if (members_ > 1) grid.back() = ceilDivide(grid.back(), members_);
    Exprs task = b_.tasks(grid);
    // Members to spare repeat the last task.
    if (members_ > 1)
      task.back() = minimum(task.back() * members_ + member_, routine.tasks.back().extent() - 1);
    write(routine.body, {routine.tasks, task});
    return b_.finish(problem_.sizes);
  }

 private:
  void write(const Routine::Steps& steps, const Point& point) {
    const Overloaded writeStep{
        [&](const Phase& it) { writePhase(it, point); },
        [&](const Routine::Loop& it) {
          b_.loop(valueOf(it.range.count, point),
                  [&](const Expr& at) { write(it.body, point.with(it.range.axis, at)); });
        },
        [&](const Routine::When& it) {
          b_.when(valueOf(it.condition, point), [&] { write(it.body, point); });
        },
        [](const auto&) { internalError("a tile step among phases"); }};
    for (const Routine::Step& step : steps) std::visit(writeStep, step.kind());
  }

  void writePhase(const Phase& phase, Point outer) {
    const std::vector<const Routine::Fold*> folds = foldsOf(phase);
    const auto stores = std::span(phase.body).subspan(folds.size());
    const Expr count = valueOf(phase.range.count, outer);
    const std::array<Lanes, 2> tile = gpu_ ? gpuTile(phase) : cpuTile(phase);
    const Lanes& points = tile[0];
    if (points.member.defined()) {
      for (Expr& position : outer.to) position = substitute(position, {member_}, {points.member});
      outer = outer.with(member_, points.member);
    }
    const Expr length = folds.empty() ? Expr() : valueOf(folds[0]->range.count, outer);
    cover(count, points, [&](const Expr& position, const Expr& valid) {
      Point point = outer.with(phase.range.axis, position);
      // Several tasks in step fill the registers with the sums of one Fold.
      const size_t together = members_ > 1 ? 1 : folds.size();
      for (size_t first = 0; first < folds.size(); first += together)
        point = withTotals(std::span(folds).subspan(first, together), phase, tile, length, point,
                           valid);
      Exprs parts;
      for (const Routine::Step& step : stores) {
        const auto& [element, value, mask] = std::get<Routine::Store>(step.kind());
        for (const Expr& part : {element.operand(0), value, mask})
          parts.push_back(guardLanes(point(withLoads(part)), points, valid));
      }
      readNow(parts);
      auto part = parts.begin();
      for (const Routine::Step& step : stores) {
        const int array = std::get<Routine::Store>(step.kind()).element.id();
        b_.store(buffers_[array], point(starts_[array]) + part[0], part[1], part[2] & valid,
                 part != parts.begin());
        part += 3;
      }
    });
  }

  /// `point` with the results of `folds`, which are computed in one loop.
  Point withTotals(std::span<const Routine::Fold* const> folds, const Phase& phase,
                   const std::array<Lanes, 2>& tile, const Expr& length, Point point,
                   const Expr& valid) {
    const Lanes &points = tile[0], &terms = tile[1];
    Exprs axes = joined({points.axes, terms.axes});
    if (points.member.defined()) axes.insert(axes.begin(), points.member);
    Exprs partials;
    for (const Routine::Fold* fold : folds)
      partials.push_back(b_.tile(axes, identityOf(fold->combiner, fold->value.type())));
    cover(length, terms, [&](const Expr& at, const Expr& inside) {
      for (size_t n = 0; n < folds.size(); ++n) {
        const Routine::Fold& fold = *folds[n];
        Point here = point.with(fold.range.axis, at);
        Exprs holders, weights;
        packWeights(phase, fold, tile, here, holders, weights);
        const Expr guarded =
            guardLanes(guardLanes(here(withLoads(fold.value)), points, valid), terms, inside);
        const Expr term = substitute(guarded, holders, weights);
        b_.assign(partials[n],
                  where(inside, combine(fold.combiner, partials[n], term), partials[n]));
      }
    });
    for (size_t n = 0; n < folds.size(); ++n) {
      // Left in registers, these sums would make LLVM spill those of the next Fold in its loop.
      if (points.member.defined()) {
        const int parked = b_.scratch(partials[n].type(), lengthOf(points.member) * points.width);
        b_.store(parked, flat(axes), partials[n]);
        partials[n] = b_.load(parked, flat(axes));
      }
      point = point.with(folds[n]->tile, terms.axes.empty() ? partials[n]
                                                            : b_.reduce(folds[n]->combiner,
                                                                        partials[n], terms.axes));
    }
    return point;
  }

  /// Eight accumulators hide the latency of a multiply-add.
  std::array<Lanes, 2> cpuTile(const Phase& phase) {
    const int64_t vector = problem_.target.vectorBytes / 4;
    const uint64_t sums = members_ > 1 ? members_ : std::max<size_t>(foldsOf(phase).size(), 1);
    const uint64_t fewest = members_ > 1 ? 2 : 1;  // So that a broadcast serves two of them
    const int64_t vectors = totalOf(phase) ? std::bit_floor(std::max(8 / sums, fewest)) : 1;
    // A load must wait for a masked store to reach the cache, so a short count gets its own width.
    const int64_t count = phase.range.count.integer().value_or(0);
    const int64_t width =
        std::min(count > 0 && count < vector ? count : widthFor(phase.range, problem_.sizes),
                 vector * vectors);
    if (members_ > 1) {
      const auto [member, lane] = b_.arange(members_, width);
      return {Lanes{{lane}, lane, width, member}, Lanes()};
    }
    if (width > 1) return {along(b_.arange(width)), Lanes()};
    const int64_t terms = totalOf(phase) ? widthFor(totalOf(phase)->range, problem_.sizes) : 1;
    return {Lanes(), terms == 1 ? Lanes() : along(b_.arange(std::min(terms, 4 * vector)))};
  }

  std::array<Lanes, 2> gpuTile(const Phase& phase) {
    const int64_t points = widthFor(phase.range, problem_.sizes);
    if (!totalOf(phase)) {
      if (points <= threads_) return {points == 1 ? Lanes() : along(b_.arange(points)), Lanes()};
      const int64_t each = std::min<int64_t>(points / threads_, 4);
      const auto [thread, turn] = b_.arange(threads_, each);
      return {Lanes{{thread, turn}, turn * threads_ + thread, threads_ * each}, Lanes()};
    }
    const Routine::Range& terms = totalOf(phase)->range;
    const int64_t height = std::min(points, threads_);
    // A count that depends on data is often far below its bound.
    const int64_t run = terms.count == terms.axis.extent() ? termRun : 2;
    const int64_t width =
        std::clamp<int64_t>(widthFor(terms, problem_.sizes), 2, threads_ / height * run);
    if (height == 1) return {Lanes(), along(b_.arange(width))};
    const auto [i, j] = b_.arange(height, width);
    return {along(i), along(j)};
  }

  static Lanes along(const Expr& lane) { return {{lane}, lane, lengthOf(lane)}; }

  void cover(const Expr& count, const Lanes& lanes,
             const std::function<void(const Expr& position, const Expr& valid)>& body) {
    if (!gpu_ && lanes.width > 1) return sweep(b_, count, lanes.position, body);
    const bool whole = knownMultiple(count) % lanes.width == 0;
    b_.loop(ceilDivide(count, lanes.width), [&](const Expr& step) {
      const Expr position = step * lanes.width + lanes.position;
      body(position, whole ? boolean(true) : position < count);
    });
  }

  /// Packs each constant matrix of a total in the order in which tiles read it. `here` then has one
  /// of `holders` in its place, which stands for one of `weights`: those need no mask.
  void packWeights(const Phase& phase, const Routine::Fold& fold, const std::array<Lanes, 2>& tile,
                   Point& here, Exprs& holders, Exprs& weights) {
    const Exprs matrix{phase.range.axis, fold.range.axis};
    for (const Expr& read : collect(fold.value, Op::Load)) {
      if (!isPackable(problem_.stage, read)) continue;
      Exprs axes = collect(read, Op::Axis);
      if (std::erase(axes, matrix[0]) + std::erase(axes, matrix[1]) < 2) continue;
      Exprs indices = axes;
      Point source;
      const size_t first = axes.size();
      axes.resize(first + 4);
      indices.resize(first + 4);
      for (const int side : {0, 1}) {
        const int64_t width = tile[side].width;
        const Expr block = axes[first + side] =
            b_.newAxis(ceilDivide(matrix[side].extent(), width));
        const Expr lane = axes[first + side + 2] = b_.newAxis(width);
        source = source.at({matrix[side]}, block * width + lane);
        indices[first + side] = matrix[side] / width;
        indices[first + side + 2] = matrix[side] % width;
      }
      const ElementType type = problem_.stage.buffers[read.id()].type;
      if (!packed_.contains(read)) packed_[read] = b_.pack(type, axes, source(read));
      weights.push_back(b_.load(packed_[read], here(flatten(indices, extentsOf(axes)))));
      holders.push_back(b_.tile({}, type));
      here = here.with(read, holders.back());
    }
  }

  /// A count or a condition, as it is now.
  Expr valueOf(const Expr& expr, const Point& point) {
    Exprs value{point(withLoads(expr))};
    readNow(value);
    return value[0];
  }

  /// Replaces the loads in `roots` by tiles, which later stores leave as they are.
  void readNow(Exprs& roots) {
    Point kept;
    for (const Expr& read : nodesOf(roots, Op::Load)) kept = kept.with(read, b_.keep(kept(read)));
    for (Expr& root : roots) root = kept(root);
  }

  /// `expr` with the elements of the routine's arrays as loads.
  Expr withLoads(const Expr& expr) const {
    return rewrite(expr, [&](const Expr& node) {
      if (node.op() != Op::Variable || isTile(node)) return node;
      return b_.load(buffers_[node.id()], starts_[node.id()] + node.operand(0));
    });
  }

  const Problem& problem_;
  int64_t threads_;
  bool gpu_;
  Builder b_;
  int64_t members_;
  Expr member_;  ///< Stands for each phase's Lanes::member
  /// Where the routine's arrays are.
  std::vector<int> buffers_;
  Exprs starts_;
  std::unordered_map<Expr, int> packed_;
};

}  // namespace

Candidates phasedRoutineCandidates(const Problem& problem) {
  return {[problem] {
    const auto& [stage, target, sizes] = problem;
    const Routine& routine = std::get<RoutineCall>(stage.anchor).routine();
    // Few tasks need all the threads that a block can have; many wait less in smaller blocks.
    const int64_t most =
        sizeOf(routine.tasks, sizes) < 2 * target.processors ? target.largestBlock : 256;
    const int64_t threads =
        std::clamp<int64_t>(parallelismOf(routine, sizes), target.warpThreads, most);
    const int64_t members = target.isGpu() ? 1 : membersOf(problem, routine);
    return PhaseWriter(problem, threads, members).write(routine);
  }};
}

}  // namespace smalti::internal::codegen
