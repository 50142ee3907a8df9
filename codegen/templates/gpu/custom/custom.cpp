// A user's routine on a GPU, with its tiles in registers. Its matmuls become Dots if all of them
// can: an operand that is only loaded is then a pipeline over the loops round it, and is fetched
// ahead. Otherwise they are loops of multiply-adds, which any routine allows.

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "codegen/backends/gpu/lower.h"
#include "codegen/templates/common/tiled_routine.h"

namespace smalti::internal::codegen {
namespace {

constexpr int mostStages = 4;
constexpr int mostCopiedPipelines = 4;
constexpr int mostWarps = 8;
constexpr int64_t elementsPerThread = 8;
constexpr size_t highestViewRank = 5;

bool readsTiles(const Expr& operand) { return has(operand, Op::Variable); }

/// The sets of tile axes that threads hold together.
std::vector<Exprs> meetingsOf(const Routine& routine, const Exprs& axes) {
  std::vector<Exprs> meetings;
  forEachStep(routine.body, [&](const Routine::Step& step) {
    Exprs roots = readsOf(step);
    if (const auto* fold = std::get_if<Routine::Fold>(&step.kind()))
      roots.push_back(fold->range.axis);
    if (std::holds_alternative<Routine::Dot>(step.kind())) {
      for (const Expr& operand : std::exchange(roots, {})) {
        if (readsTiles(operand)) meetings.push_back(axesIn({operand}, axes));
      }
    }
    if (tileOf(step).defined()) roots.push_back(tileOf(step));
    meetings.push_back(axesIn(roots, axes));
  });
  return meetings;
}

/// What Dots need to know of a routine, if all its matmuls can be Dots.
struct Dots {
  ElementType type;
  std::unordered_set<Expr> alongM, alongN;  ///< Tile axes
  bool sameStepsInEachTask = true;
};

class DotFinder {
 public:
  DotFinder(const Stage& stage, const Routine& routine) : stage_(stage), routine_(routine) {}

  std::optional<Dots> find() {
    visit(routine_.body, {}, true);
    const auto countIn = [](const auto& role, const Exprs& axes) {
      return std::ranges::count_if(axes, [&](const Expr& it) { return role.contains(it); });
    };
    // A Dot spreads its two axes over all the threads, which leaves none for a third.
    for (const Exprs& axes : meetingsOf(routine_, routine_.axes)) {
      const int64_t m = countIn(dots_.alongM, axes), n = countIn(dots_.alongN, axes);
      possible_ &= m <= 1 && n <= 1 && (m + n == 0 || m + n == std::ssize(axes));
    }
    return possible_ && !dots_.alongM.empty() ? std::optional(dots_) : std::nullopt;
  }

 private:
  /// `pipelinable`: whether each pass of the loops with `counters` is known in advance.
  void visit(const Routine::Steps& steps, const Exprs& counters, bool pipelinable) {
    for (const Routine::Step& step : steps) {
      if (const auto* dot = std::get_if<Routine::Dot>(&step.kind())) {
        possible_ &= pipelinable;
        if (!counters.empty()) dots_.sameStepsInEachTask &= !has(counters[0].extent(), Op::Axis);
        note(*dot);
      } else if (const auto* loop = std::get_if<Routine::Loop>(&step.kind())) {
        const Expr& count = loop->range.count;
        const Exprs inner = joined({counters, {loop->range.axis}});
        const bool regular = !has(count, Op::Axis) && isTrue(count > 0);
        visit(loop->body, inner, pipelinable && (counters.empty() || regular));
      } else if (const Routine::Steps* body = bodyOf(step)) {
        visit(*body, counters, false);
      }
    }
  }

  void note(const Routine::Dot& it) {
    const ElementType type =
        it.operandType == ElementType::Float32 ? stage_.operandType : it.operandType;
    const auto spans = [](const Expr& position, int64_t least) {
      return lengthOf(position) >= least && lengthOf(position) <= 256;
    };
    possible_ &= (dots_.alongM.empty() || dots_.type == type) && !readsTiles(it.right) &&
                 spans(it.m, 64) && spans(it.n, 16) && spans(it.k, 16);
    dots_.type = type;
    dots_.alongM.insert(it.m);
    dots_.alongN.insert(it.n);
    if (readsTiles(it.left)) dots_.alongN.insert(it.k);
    for (const Expr& position : dots_.alongM) possible_ &= !dots_.alongN.contains(position);
  }

  const Stage& stage_;
  const Routine& routine_;
  Dots dots_{};
  bool possible_ = true;
};

class GpuWriter : public RoutineWriter {
 public:
  GpuWriter(const Problem& problem, const Routine& routine, BlockConfig config,
            std::optional<Dots> dots, int stages)
      : RoutineWriter(problem, routine,
                      fmt::format("_w{}{}{}", config.warps, dots ? fmt::format("_s{}", stages) : "",
                                  config.persistent ? "_persistent" : ""),
                      config),
        dots_(std::move(dots)),
        stages_(stages) {
    declareAxes();
  }

 private:
  /// Axes that meet, even through others, are declared together, and so share out the threads.
  void declareAxes() {
    std::vector<Exprs> meetings = meetingsOf(routine_, axes_);
    for (const Expr& first : axes_) {
      if (bindings_.contains(first)) continue;
      Exprs together{first};
      const bool ofDot = dots_ && (dots_->alongM.contains(first) || dots_->alongN.contains(first));
      for (size_t known = 0; !ofDot && std::exchange(known, together.size()) < together.size();) {
        for (const Exprs& axes : meetings) {
          if (!axesIn(axes, together).empty()) together = axesOf(joined({axes, together}));
        }
      }
      const Exprs made = b_.arange(mapped(together, lengthOf));
      for (size_t k = 0; k < made.size(); ++k) bindings_[together[k]] = made[k];
    }
  }

  Exprs bound(Exprs axes) {
    for (Expr& position : axes) position = bindings_.at(position);
    return axes;
  }

  Expr read(const Expr& element) override { return tiles_.at(element.id()); }

  Expr registersOf(const Expr& tile) {
    Expr& made = tiles_[tile.id()];
    if (made.defined()) return made;
    Exprs axes = axesOf({tile});
    if (dots_ && axes.size() == 2 && dots_->alongM.contains(axes[1])) std::swap(axes[0], axes[1]);
    return made = b_.tile(bound(axes), tile.type());
  }

  void write(const Routine::Assign& it) override {
    const Expr value = here(it.value);
    b_.assign(registersOf(it.tile), value);
  }

  void write(const Routine::Fold& it) override {
    b_.assign(registersOf(it.tile), b_.reduce(it.combiner, here(it.value), bound({it.range.axis})));
  }

  void write(const Routine::Loop& loop) override {
    counters_.push_back(loop.range.axis);
    const auto* only =
        loop.body.size() == 1 ? std::get_if<Routine::Dot>(&loop.body[0].kind()) : nullptr;
    if (dots_ && stages_ > 1 && only && only->accumulates && !readsTiles(only->left)) {
      overlap(*only, here(loop.range.count));
    } else {
      RoutineWriter::write(loop);
    }
    counters_.pop_back();
  }

  void write(const Routine::Dot& it) override {
    if (!dots_) return multiplyAndAdd(it);
    const Exprs pipelines = pipelinesOf(it);
    start(it, pipelines);
    b_.waitForDots();
    release(pipelines);
  }

  /// Each step's matmul runs while the next step's tiles are awaited.
  void overlap(const Routine::Dot& it, const Expr& count) {
    const Exprs pipelines = pipelinesOf(it);
    b_.loop(count, [&](const Expr& step) {
      start(it, pipelines);
      b_.waitForDots(1);
      b_.when(step > 0, [&] { release(pipelines); });
    });
    b_.waitForDots();
    b_.when(count > 0, [&] { release(pipelines); });
  }

  void start(const Routine::Dot& it, const Exprs& pipelines) {
    for (const Expr& pipeline : pipelines) b_.advance(pipeline);
    b_.dot(registersOf(it.tile), pipelines.size() > 1 ? pipelines[1] : here(it.left), pipelines[0],
           bindings_.at(it.k), boolean(it.accumulates));
  }

  void release(const Exprs& pipelines) {
    for (const Expr& pipeline : pipelines) b_.release(pipeline);
  }

  /// That of the right operand, then that of the left if it is only loaded.
  Exprs pipelinesOf(const Routine::Dot& it) {
    Shape counts;
    for (const Expr& counter : counters_) counts.push_back(here(counter.extent()));
    const Expr step = b_.newAxis(product(counts));
    const Exprs positions = unflatten(step, counts);
    const auto outer = bindings_;
    for (size_t k = 0; k < positions.size(); ++k) bindings_[counters_[k]] = positions[k];

    const auto pipeline = [&](const Expr& operand, const Expr& rows, const Expr& columns) {
      std::variant<Expr, Box, Patches> source = here(operand);
      const std::optional<Box> box = boxOf(operand, rows, columns);
      if (box && copied_++ < mostCopiedPipelines) source = *box;
      return b_.pipeline(dots_->type, bindings_.at(rows), bindings_.at(columns), step, stages_,
                         source);
    };
    Exprs pipelines{boxOf(it.right, it.k, it.n) ? pipeline(it.right, it.k, it.n)
                                                : pipeline(it.right, it.n, it.k)};
    if (!readsTiles(it.left)) pipelines.push_back(pipeline(it.left, it.m, it.k));
    bindings_ = outer;
    return pipelines;
  }

  /// If `operand` is a plain rectangle of an array, whose rows TMA can fetch.
  std::optional<Box> boxOf(const Expr& operand, const Expr& rows, const Expr& columns) {
    if (operand.op() != Op::Load || collect(operand, Op::Load).size() > 1) return std::nullopt;
    const int position = operand.id() - Routine::firstId;
    const Shape& shape = call_.callee->operands[position].shape;
    if (shape.size() > highestViewRank || operand.mask() != isInside(operand.indices(), shape))
      return std::nullopt;

    // The dimensions that no tile axis moves along, then that of the rows, then the columns'.
    std::vector<Exprs> dimensions;
    Box box;
    for (const Exprs& moving : {Exprs{}, Exprs{rows}, Exprs{columns}}) {
      for (const Expr& dimension : ops::axesOf(shape)) {
        const Expr& index = operand.indices()[dimension.id()];
        if (axesOf({index}) != moving) continue;
        const Expr origin = moving.empty() ? index : index - moving[0];
        if (!axesOf({origin}).empty()) return std::nullopt;
        dimensions.push_back({dimension});
        box.origin.push_back(here(origin));
      }
      if (moving.empty()) box.rowDimension = static_cast<int>(dimensions.size());
      if (!moving.empty() && dimensions.size() != box.rowDimension + (moving[0] == rows ? 1 : 2))
        return std::nullopt;
    }
    const std::optional<View> view = asView(call_.operands[position], dimensions);
    if (dimensions.size() < shape.size() || !view ||
        !isCopyable(problem_.stage, *view, dots_->type) ||
        knownMultiple(box.origin.back()) * bytesOf(dots_->type) % bufferAlignment != 0) {
      return std::nullopt;
    }
    box.view = *view;
    return box;
  }

  /// Each thread reads what it needs: from memory, or from a copy in scratch of what others hold.
  void multiplyAndAdd(const Routine::Dot& it) {
    Exprs operands;
    for (const Expr& operand : {it.left, it.right}) {
      operands.push_back(here(operand));
      if (!readsTiles(operand)) continue;
      const Exprs axes = bound(axesOf({operand}));
      const int buffer = b_.scratch(operand.type(), *countOf(axes).integer());
      b_.store(buffer, flatten(axes, extentsOf(axes)), operands.back());
      operands.back() = b_.load(buffer, flatten(axes, extentsOf(axes)));
    }
    const Expr sums = registersOf(it.tile);
    if (!it.accumulates) b_.assign(sums, 0);
    b_.loop(it.k.extent(), [&](const Expr& step) {
      b_.assign(sums,
                substitute(multiplyAdd(operands[0], operands[1], sums), bound({it.k}), {step}));
    });
  }

  std::optional<Dots> dots_;
  int stages_;
  int copied_ = 0;
  Exprs counters_;  ///< Of the routine's loops that are open
  std::unordered_map<int, Expr> tiles_;
};

}  // namespace

std::variant<Program, Refusal> writeForGpu(const Problem& problem, const Routine& routine) {
  const Target& target = problem.target;
  const int warpLimit = std::min(mostWarps, target.largestBlock / target.warpThreads);
  const auto fitted = [&](BlockConfig config, const std::optional<Dots>& dots,
                          int stages) -> std::variant<Program, Refusal> {
    Program program = GpuWriter(problem, routine, config, dots, stages).finish();
    const std::string shortfall = shortfallOf(program, target);
    if (!shortfall.empty()) return Refusal{shortfall};
    return program;
  };

  const std::optional<Dots> dots = DotFinder(problem.stage, routine).find();
  if (!dots || warpLimit < 4) {
    int64_t largest = 1;
    for (const Exprs& axes : meetingsOf(routine, routine.axes))
      largest = std::max(largest, *countOf(axes).integer());
    const int64_t warps = largest / (elementsPerThread * target.warpThreads);
    return fitted({static_cast<int>(std::clamp<int64_t>(warps, 1, warpLimit))}, {}, 0);
  }

  const auto isTall = [](const Expr& m) { return lengthOf(m) >= 128; };
  const BlockConfig config{
      .warps = warpLimit == 8 && std::ranges::all_of(dots->alongM, isTall) ? 8 : 4,
      .persistent = target.tma && dots->sameStepsInEachTask && bytesOf(dots->type) == 2 &&
                    sizeOf(routine.tasks, problem.sizes) > target.processors};
  for (int stages = mostStages;; --stages) {
    auto written = fitted(config, dots, stages);
    if (std::holds_alternative<Program>(written) || stages == 1) return written;
  }
}

}  // namespace smalti::internal::codegen
