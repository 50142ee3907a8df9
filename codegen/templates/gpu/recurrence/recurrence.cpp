// An LSTM, GRU or RNN: any phased Routine whose totals multiply constant weights by a vector of its
// task.
//
// Several sequences run in step, as the columns of a GEMM whose rows are a phase's points. The
// blocks of a cluster divide those rows, so each has only a share of the weights, which stays in
// its registers or its shared memory if it fits. At each step they gather the vector from each
// other's shared memory.

#include <algorithm>
#include <map>
#include <utility>

#include "codegen/templates/common/access.h"
#include "codegen/templates/gpu/recurrence/multiply_adds.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

using Phase = Routine::Phase;
using Schedule = RecurrenceSchedule;

std::string nameOf(const Schedule& it) {
  const std::string tile = fmt::format("recurrence_{}x{}", it.rows * it.turns, it.sequences);
  if (const auto& lanes = it.lanes) {
    return fmt::format("{}_cluster{}_held{}_kept{}_streamed{}", tile, it.cluster, lanes->held,
                       lanes->kept, lanes->streamed);
  }
  return fmt::format("{}x{}_cluster{}_{}", tile, it.tileK, it.cluster,
                     it.stages > 0 ? fmt::format("kept{}_s{}", it.kept, it.stages) : "resident");
}

class RecurrenceWriter {
 public:
  RecurrenceWriter(const Problem& problem, const Recurrence& recurrence, const Schedule& schedule)
      : problem_(problem),
        routine_(std::get<RoutineCall>(problem.stage.anchor).routine()),
        recurrence_(recurrence),
        schedule_(schedule),
        b_(problem.stage, nameOf(schedule),
           {.warps = schedule.warps, .cluster = schedule.cluster}) {
    if (schedule.lanes) {
      laneAxes_.emplace(b_, schedule);
      tile_ = {laneAxes_->row(), laneAxes_->ownSequence()};
      tileAxes_ = {laneAxes_->pair, laneAxes_->lane, laneAxes_->twin, laneAxes_->own};
    } else {
      chunks_ = divideUp(recurrence.points, schedule.tileK);
      tile_ = b_.arange(schedule.rows, schedule.sequences);
      tileAxes_ = {tile_[0], tile_[1]};
      k_ = b_.arange(schedule.tileK);
    }
  }

  Program write() {
    const int output = problem_.stage.outputs[0].buffer;
    arrays_ = {output};
    locals_.resize(1 + routine_.locals.size());
    for (const Routine::Array& local : routine_.locals) {
      const int array = std::ssize(arrays_);
      if (recurrence_.isVector(array)) {
        arrays_.push_back(b_.scratch(problem_.stage.operandType, schedule_.vectorElements()));
      } else if (schedule_.turns > 1) {
        arrays_.push_back(
            b_.scratch(local.type, schedule_.turns * schedule_.rows * schedule_.sequences));
      } else {
        arrays_.push_back(-1);
        locals_[array] = b_.tile(tileAxes_, zeroOf(local.type));
      }
    }
    const Exprs shared(routine_.tasks.begin(), routine_.tasks.end() - 1);
    const Exprs task = b_.tasks(
        {countOf(shared), ceilDivide(routine_.tasks.back().extent(), schedule_.sequences)});
    matrix_ = task[0];
    const Point sequences =
        Point()
            .within(shared, matrix_)
            .at({routine_.tasks.back()}, task[1] * schedule_.sequences + tile_[1])
            .onlyIf(hasSequence());
    declareOperands(routine_.body, {});
    write(routine_.body, sequences, 0);
    Program program = b_.finish(problem_.sizes);
    for (const auto& [phase, matmuls] : recurrence_.matmuls)
      program.buffers[arrays_[matmuls.vector]].mayOverflow = program.buffers[output].mayOverflow;
    // The next step rounds them. An exact division would take most of a step.
    program.narrowResults = bytesOf(problem_.stage.operandType) == 2;
    return program;
  }

 private:
  /// Of a phase's Folds.
  struct Operands {
    int buffer = 0;  ///< Of the vectors
    std::optional<LaneMatmuls> inLanes;
    // Or pipelines:
    Expr vectors;
    Exprs kept;     ///< The first chunk of the first Folds' weights
    Expr streamed;  ///< All the other weights, if there are any
  };

  /// A row may have more lanes than sequences.
  Expr hasSequence() const { return tile_[1] < schedule_.sequences; }
  /// Whether several turns multiply one tile of vectors.
  bool sharesVectors() const { return !laneAxes_ && chunks_ == 1 && schedule_.turns > 1; }
  Expr rankOfBlock() const { return schedule_.cluster > 1 ? b_.rank() : 0; }

  /// `loops` are the axes of those around `steps`.
  void declareOperands(const Routine::Steps& steps, const Exprs& loops) {
    for (const Routine::Step& step : steps) {
      const Expr& position = rangeOf(step)->axis;
      if (const auto* loop = std::get_if<Routine::Loop>(&step.kind())) {
        declareOperands(loop->body, joined({loops, {position}}));
      } else if (const auto it = recurrence_.matmuls.find(position.id());
                 it != recurrence_.matmuls.end()) {
        const Matmuls& matmuls = it->second;
        Operands& made = operands_[position.id()];
        made.buffer = arrays_[matmuls.vector];
        if (laneAxes_) {
          made.inLanes.emplace(b_, problem_.stage.operandType, schedule_, *laneAxes_, matmuls,
                               Exprs(routine_.tasks.begin(), routine_.tasks.end() - 1), position,
                               matrix_ * schedule_.cluster + rankOfBlock());
        } else {
          made.vectors = pipelineVectors(made.buffer, countOf(loops));
          pipelineWeights(matmuls, position, countOf(loops), made);
        }
      }
    }
  }

  /// Where a vector starts in a `round` of the loops around its phases.
  Expr copyFor(const Expr& round) const {
    return round % schedule_.copies() * (schedule_.cluster * schedule_.shareOfBlock());
  }
  /// From there.
  Expr placeOf(const Expr& block, const Expr& sequence, const Expr& point) const {
    return block * schedule_.shareOfBlock() + sequence * schedule_.rowLength() + point;
  }

  Expr elementOfVector(int buffer, const Expr& round, const Expr& sequence, const Expr& k) const {
    const int64_t points = schedule_.turns * schedule_.rows;
    return b_.load(buffer, copyFor(round) + placeOf(k / points, sequence, k % points),
                   k < schedule_.cluster * points);
  }

  /// Vectors of one chunk serve all the turns.
  Expr pipelineVectors(int buffer, const Expr& rounds) {
    const int64_t each = chunks_ > 1 ? schedule_.turns * chunks_ : 1;
    const Expr step = b_.newAxis(rounds * each), k = step % chunks_ * schedule_.tileK + k_;
    return b_.pipeline(problem_.stage.operandType, tile_[1], k_, step, chunks_ > 1 ? 2 : 1,
                       elementOfVector(buffer, step / each, tile_[1], k));
  }

  /// Packs them as [matrix][tile of points][chunk][fold][row][k].
  void pipelineWeights(const Matmuls& matmuls, const Expr& unit, const Expr& repeats,
                       Operands& made) {
    const Exprs shared(routine_.tasks.begin(), routine_.tasks.end() - 1);
    const int64_t folds = std::ssize(matmuls.weights), tileK = schedule_.tileK;
    const Exprs axes = b_.newAxes({countOf(shared), schedule_.cluster * schedule_.turns, chunks_,
                                   folds, schedule_.rows, tileK});
    const Point source = Point()
                             .within(shared, axes[0])
                             .at({unit}, axes[1] * schedule_.rows + axes[4])
                             .at({matmuls.k}, axes[2] * tileK + axes[5]);
    const ElementType type = problem_.stage.operandType;
    const int64_t ofBlock = schedule_.turns * chunks_ * folds;
    const View view{b_.pack(type, axes, weightOfFold(matmuls, source, axes[3])),
                    0,
                    {countOf(shared) * schedule_.cluster * ofBlock, schedule_.rows, tileK},
                    {schedule_.rows * tileK, tileK, 1}};
    const auto pipeline = [&](const Expr& step, const Expr& slab, int stages) {
      const Expr first = (matrix_ * schedule_.cluster + rankOfBlock()) * ofBlock;
      return b_.pipeline(type, tile_[0], k_, step, stages, Box{view, {first + slab, 0, 0}, 1});
    };
    const int64_t kept = std::min(schedule_.kept, folds);
    for (int64_t fold = 0; fold < kept; ++fold)
      b_.advance(made.kept.emplace_back(pipeline(b_.newAxis(1), fold, 1)));
    if (kept == ofBlock) return;
    const Expr step = b_.newAxis(repeats * (ofBlock - kept));
    made.streamed = pipeline(step, kept + step % (ofBlock - kept), schedule_.stages);
  }

  void write(const Routine::Steps& steps, const Point& point, const Expr& round) {
    for (const Routine::Step& step : steps) {
      if (const auto* loop = std::get_if<Routine::Loop>(&step.kind())) {
        write(*loop, point, round);
        continue;
      }
      const auto& phase = std::get<Phase>(step.kind());
      const auto found = operands_.find(phase.range.axis.id());
      Operands* operands = found == operands_.end() ? nullptr : &found->second;
      if (operands) {
        b_.gatherAcrossCluster(operands->buffer, copyFor(round), schedule_.shareOfBlock());
      }
      if (operands && sharesVectors()) b_.advance(operands->vectors);
      b_.loop(schedule_.turns,
              [&](const Expr& turn) { writeTile(phase, point, round, turn, operands); });
    }
  }

  Point tileOf(const Phase& phase, const Point& sequences, const Expr& turn) const {
    return sequences.at({phase.range.axis},
                        (rankOfBlock() * schedule_.turns + turn) * schedule_.rows + tile_[0]);
  }

  /// With one tile of points, its biases and the like stay in registers, and each step loads the
  /// next one's inputs beside its matmuls.
  void write(const Routine::Loop& loop, Point point, const Expr& round) {
    struct Input {
      Expr read;
      Point tile;
      Expr next;
    };
    std::vector<Input> inputs;
    const Expr &step = loop.range.axis, &steps = loop.range.count;
    Exprs seen;
    for (const Routine::Step& each : loop.body) {
      const auto* phase = std::get_if<Phase>(&each.kind());
      if (!phase || schedule_.turns > 1) continue;
      for (const Routine::Step& store : std::span(phase->body).subspan(foldsOf(*phase).size())) {
        for (const Expr& read : nodesOf(readsOf(store), Op::Load)) {
          if (has(read, Op::Variable) || std::ranges::count(seen, read) > 0) continue;
          seen.push_back(read);
          const Point tile = tileOf(*phase, point, 0);
          if (contains(read, step)) {
            inputs.push_back({read, tile, b_.keep(tile.with(step, 0).onlyIf(steps > 0)(read))});
          } else {
            point = point.with(read, b_.keep(tile(read)));
          }
        }
      }
    }
    b_.loop(steps, [&](const Expr& at) {
      Point now = point.with(step, at);
      for (const Input& input : inputs) now = now.with(input.read, b_.keep(input.next));
      fetchAhead_ = [&] {
        for (const auto& [read, tile, next] : inputs)
          b_.assign(next, tile.with(step, at + 1).onlyIf(at + 1 < steps)(read));
      };
      write(loop.body, now, round * steps + at);
      fetchAhead();
    });
  }

  void fetchAhead() {
    if (fetchAhead_) std::exchange(fetchAhead_, nullptr)();
  }

  void writeTile(const Phase& phase, const Point& sequences, const Expr& round, const Expr& turn,
                 Operands* operands) {
    const std::vector<const Routine::Fold*> folds = foldsOf(phase);
    Exprs parts;
    const auto stores = std::span(phase.body).subspan(folds.size());
    for (const Routine::Step& step : stores) {
      const auto& [element, value, mask] = std::get<Routine::Store>(step.kind());
      parts.insert(parts.end(), {withLoads(value, turn), withLoads(mask, turn)});
    }
    Point point = tileOf(phase, sequences, turn);
    const auto keep = [&](bool ofArrays) {
      for (const Expr& read : nodesOf(parts, Op::Load)) {
        if ((std::ranges::count(arrays_, read.id()) > 0) == ofArrays)
          point = point.with(read, b_.keep(point(read)));
      }
    };
    keep(false);
    const Exprs sums = operands ? multiply(*operands, folds.size(), round, turn) : Exprs();
    for (size_t n = 0; n < sums.size(); ++n) point = point.with(folds[n]->tile, sums[n]);
    keep(true);
    // Every store reads the locals as they were before any.
    for (Expr& part : parts) part = b_.keep(point(part));
    for (size_t n = 0; n < stores.size(); ++n) {
      const Expr& element = std::get<Routine::Store>(stores[n].kind()).element;
      const Expr &value = parts[2 * n], &mask = parts[2 * n + 1];
      if (recurrence_.isVector(element.id())) {
        b_.store(
            arrays_[element.id()],
            copyFor(round) + placeOf(rankOfBlock(), tile_[1], turn * schedule_.rows + tile_[0]),
            where(point.valid, value, 0), hasSequence());
      } else if (const Expr place = withLoads(element, turn); place.op() == Op::Load) {
        b_.store(place.id(), point(place.operand(0)), value, mask & point.valid);
      } else {
        b_.assign(place, where(mask, value, place));
      }
    }
  }

  /// The sums of a phase's Folds.
  Exprs multiply(Operands& operands, size_t folds, const Expr& round, const Expr& turn) {
    if (operands.inLanes) {
      fetchAhead();
      return operands.inLanes->multiply(turn, [&](const Expr& sequence, const Expr& k) {
        return elementOfVector(operands.buffer, round, sequence, k);
      });
    }
    Exprs sums(folds);
    for (Expr& sum : sums) sum = b_.tile(tileAxes_, zeroOf(ElementType::Float32));
    const Expr& streamed = operands.streamed;
    const auto multiplyChunk = [&](std::span<const Expr> kept, bool isFirst) {
      if (!sharesVectors()) b_.advance(operands.vectors);
      fetchAhead();
      for (size_t fold = 0; fold < sums.size(); ++fold) {
        const bool stays = fold < kept.size();
        if (!stays) b_.advance(streamed);
        b_.dot(sums[fold], stays ? kept[fold] : streamed, operands.vectors, k_, boolean(true));
        if (stays) continue;
        b_.waitForDots(1);
        if (!isFirst || fold > kept.size()) b_.release(streamed);
      }
    };
    multiplyChunk(operands.kept, true);
    b_.loop(chunks_ - 1, [&](const Expr&) { multiplyChunk({}, false); });
    b_.waitForDots();
    if (streamed.defined()) b_.release(streamed);
    return sums;
  }

  /// `expr` with the elements of the routine's arrays as loads.
  Expr withLoads(const Expr& expr, const Expr& turn) const {
    return rewrite(expr, [&](const Expr& node) {
      if (node.op() != Op::Variable || isTile(node)) return node;
      if (locals_[node.id()].defined()) return locals_[node.id()];
      const Expr own = (turn * schedule_.rows + tile_[0]) * schedule_.sequences + tile_[1];
      return b_.load(arrays_[node.id()], node.id() == 0 ? node.operand(0) : own);
    });
  }

  const Problem& problem_;
  const Routine& routine_;
  const Recurrence& recurrence_;
  Schedule schedule_;
  int64_t chunks_ = 1;  ///< Of K
  Builder b_;
  std::array<Expr, 2> tile_;  ///< Points and sequences
  Exprs tileAxes_;            ///< Over which those run
  std::optional<LaneAxes> laneAxes_;
  Expr k_;
  Expr matrix_;
  std::function<void()> fetchAhead_;  ///< What is yet to be loaded for the next step
  std::vector<int> arrays_;           ///< The buffers of the routine's
  Exprs locals_;                      ///< In their place, where a block has one tile of points
  std::map<int, Operands> operands_;  ///< By the id of their phase's axis
};

}  // namespace

Verdict acceptRecurrence(const Kernel& kernel, const Target& target) {
  const Stage& stage = kernel.stages[0];
  const auto* call = std::get_if<RoutineCall>(&stage.anchor);
  if (kernel.stages.size() > 1 || !call || !call->isBuiltIn() ||
      computeType(stage.operandType) != ElementType::Float32)
    return {};
  const auto recurrence = asRecurrence(stage, call->routine());
  if (!recurrence) return {};
  if (!canSchedule(stage, target, *recurrence))
    return Refusal{"its state does not fit in shared memory"};
  return accepted(stage, target, [recurrence](const Problem& problem) {
    Candidates found;
    for (const Schedule& schedule : schedulesOf(problem, *recurrence))
      found.emplace_back([=] { return RecurrenceWriter(problem, *recurrence, schedule).write(); });
    return found;
  });
}

}  // namespace smalti::internal::codegen
