// An LSTM, GRU or RNN on the MMA unit: any phased Routine whose totals multiply constant weights by
// a vector of its task.
//
// Several sequences run in step, as the columns of a GEMM whose rows are a phase's points. The
// blocks of a cluster divide those rows, so each has only a share of the weights, which stays in
// its shared memory if it fits. At each step they gather the vector from each other's shared
// memory.

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/common/access.h"
#include "codegen/templates/common/templates.h"
#include "ops/graph/routine.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

using Phase = Routine::Phase;

constexpr int64_t tileRows = 64;
/// Each pipeline that TMA fills takes a producer warp.
constexpr int64_t mostPipelines = 4;
constexpr int fewestStages = 3;

/// The Folds of a phase, over one axis `k`.
struct Matmuls {
  Expr k;
  int vector = 0;  ///< The local that they multiply
  Exprs weights;
};

struct Recurrence {
  int64_t points = 0;  ///< Of every phase, and the terms of every Fold
  int folds = 0;
  std::map<int, Matmuls> matmuls;  ///< By the id of their phase's axis

  bool isVector(int array) const {
    return std::ranges::any_of(matmuls, [&](const auto& it) { return it.second.vector == array; });
  }
};

std::optional<Matmuls> matmulsOf(const Stage& stage, const Routine& routine, const Phase& phase) {
  Matmuls found{foldsOf(phase)[0]->range.axis};
  const Exprs allowed =
      joined({{routine.tasks.begin(), routine.tasks.end() - 1}, {phase.range.axis, found.k}});
  for (const Routine::Fold* fold : foldsOf(phase)) {
    const Expr term = substitute(fold->value, {fold->range.axis}, {found.k});
    if (fold->combiner != Combiner::Sum || term.op() != Op::Multiply) return std::nullopt;
    const int side = isPackable(stage, term.operand(0)) ? 0 : 1;
    const Expr &weight = term.operand(side), &vector = term.operand(1 - side);
    const auto isAllowed = [&](const Expr& position) {
      return std::ranges::count(allowed, position) > 0;
    };
    if (!isPackable(stage, weight) || !std::ranges::all_of(collect(weight, Op::Axis), isAllowed) ||
        vector.op() != Op::Variable || isTile(vector) || vector.id() == 0 ||
        vector.operand(0) != found.k || (found.vector > 0 && found.vector != vector.id())) {
      return std::nullopt;
    }
    found.vector = vector.id();
    found.weights.push_back(weight);
  }
  return found;
}

/// Whether a block needs only its own points' elements of the locals, but for the vectors. Each of
/// those is written whole, in one place, and only one phase's Folds read it.
bool keepsToItsPoints(const Routine& routine, const Recurrence& recurrence) {
  bool keeps = true;
  std::map<int, int> writers, readers;
  for (const auto& [phase, matmuls] : recurrence.matmuls) ++readers[matmuls.vector];
  forEachStep(routine.body, [&](const Routine::Step& step) {
    const auto* phase = std::get_if<Phase>(&step.kind());
    if (!phase) return;
    const auto isOwn = [&](const Expr& it) { return it.operand(0) == phase->range.axis; };
    for (const Routine::Step& inner : std::span(phase->body).subspan(foldsOf(*phase).size())) {
      const auto& [element, value, mask] = std::get<Routine::Store>(inner.kind());
      for (const Expr& it : nodesOf({element.operand(0), value, mask}, Op::Variable))
        keeps &= isTile(it) || (it.id() > 0 && !recurrence.isVector(it.id()) && isOwn(it));
      keeps &= element.id() == 0 || isOwn(element);
      if (recurrence.isVector(element.id())) writers[element.id()] += isTrue(mask) ? 1 : 2;
    }
  });
  return keeps && writers == readers && readers.size() == recurrence.matmuls.size();
}

std::optional<Recurrence> asRecurrence(const Stage& stage, const Routine& routine) {
  Recurrence found;
  bool fits = !routine.tasks.empty() && routine.storesOnce;
  forEachStep(routine.body, [&](const Routine::Step& step) {
    const Routine::Range* range = rangeOf(step);
    fits &= !std::holds_alternative<Routine::When>(step.kind()) &&
            (!range || range->count == range->axis.extent());
    if (!fits || !range || std::holds_alternative<Routine::Loop>(step.kind())) return;
    if (found.points == 0) found.points = range->count.integer().value_or(0);
    fits = found.points > 0 && range->count == found.points;
    const auto* phase = std::get_if<Phase>(&step.kind());
    if (!fits || !phase || foldsOf(*phase).empty()) return;
    const auto matmuls = matmulsOf(stage, routine, *phase);
    fits = matmuls.has_value();
    if (fits) found.matmuls[range->axis.id()] = *matmuls;
    found.folds += static_cast<int>(foldsOf(*phase).size());
  });
  fits =
      fits && found.folds > 0 && found.folds <= mostPipelines && keepsToItsPoints(routine, found);
  return fits ? std::optional(found) : std::nullopt;
}

struct Schedule {
  int64_t sequences;  ///< Of a task
  int cluster;
  int64_t turns;  ///< The tiles of points that each block takes
  int64_t tileK;
  int64_t kept;  ///< The tiles of a phase's weights that stay in shared memory
  int stages;    ///< Of those that are fetched again at each step; zero if there are none

  /// A vector lies in shared memory as [copy][block][sequence][point], with padded rows. In a
  /// cluster, steps use two copies in turn.
  int64_t copies() const { return cluster > 1 ? 2 : 1; }
  int64_t rowLength() const { return turns * tileRows + 8; }
  int64_t shareOfBlock() const { return sequences * rowLength(); }
  int64_t vectorElements() const { return copies() * cluster * shareOfBlock(); }
};

class RecurrenceWriter {
 public:
  RecurrenceWriter(const Problem& problem, const Recurrence& recurrence, const Schedule& schedule)
      : problem_(problem),
        routine_(std::get<RoutineCall>(problem.stage.anchor).routine()),
        recurrence_(recurrence),
        schedule_(schedule),
        chunks_(divideUp(recurrence.points, schedule.tileK)),
        b_(problem.stage,
           fmt::format("recurrence_{}x{}x{}_cluster{}_{}", tileRows * schedule.turns,
                       schedule.sequences, schedule.tileK, schedule.cluster,
                       schedule.stages > 0
                           ? fmt::format("kept{}_s{}", schedule.kept, schedule.stages)
                           : "resident"),
           {.cluster = schedule.cluster}),
        tile_(b_.arange(tileRows, schedule.sequences)),
        k_(b_.arange(schedule.tileK)) {}

  Program write() {
    const int output = problem_.stage.outputs[0].buffer;
    arrays_ = {output};
    locals_.resize(1 + routine_.locals.size());
    for (const Routine::Array& local : routine_.locals) {
      const int array = std::ssize(arrays_);
      if (recurrence_.isVector(array)) {
        arrays_.push_back(b_.scratch(problem_.stage.operandType, schedule_.vectorElements()));
      } else if (schedule_.turns > 1) {
        arrays_.push_back(b_.scratch(local.type, schedule_.turns * tileRows * schedule_.sequences));
      } else {
        arrays_.push_back(-1);
        locals_[array] = b_.tile({tile_[0], tile_[1]}, zeroOf(local.type));
      }
    }
    const Exprs shared(routine_.tasks.begin(), routine_.tasks.end() - 1);
    const Exprs task = b_.tasks(
        {countOf(shared), ceilDivide(routine_.tasks.back().extent(), schedule_.sequences)});
    matrix_ = task[0];
    const Point sequences =
        Point()
            .within(shared, matrix_)
            .at({routine_.tasks.back()}, task[1] * schedule_.sequences + tile_[1]);
    declarePipelines(routine_.body, {});
    write(routine_.body, sequences, 0);
    Program program = b_.finish(problem_.sizes);
    for (const auto& [phase, matmuls] : recurrence_.matmuls)
      program.buffers[arrays_[matmuls.vector]].mayOverflow = program.buffers[output].mayOverflow;
    // The next step rounds them. An exact division would take most of a step.
    program.narrowResults = bytesOf(problem_.stage.operandType) == 2;
    return program;
  }

 private:
  struct Pipelines {
    int buffer;  ///< Of the vectors
    Expr vectors;
    Exprs kept;     ///< The first chunk of the first Folds' weights
    Expr streamed;  ///< All the other weights, if there are any
  };

  /// Whether several turns multiply one tile of vectors.
  bool sharesVectors() const { return chunks_ == 1 && schedule_.turns > 1; }
  Expr rankOfBlock() const { return schedule_.cluster > 1 ? b_.rank() : 0; }

  /// `loops` are the axes of those around `steps`.
  void declarePipelines(const Routine::Steps& steps, const Exprs& loops) {
    for (const Routine::Step& step : steps) {
      const Expr& position = rangeOf(step)->axis;
      if (const auto* loop = std::get_if<Routine::Loop>(&step.kind())) {
        declarePipelines(loop->body, joined({loops, {position}}));
      } else if (const auto it = recurrence_.matmuls.find(position.id());
                 it != recurrence_.matmuls.end()) {
        const int buffer = arrays_[it->second.vector];
        Pipelines& made =
            pipelines_[position.id()] = {buffer, pipelineVectors(buffer, countOf(loops))};
        pipelineWeights(it->second, position, countOf(loops), made);
      }
    }
  }

  /// Where a vector starts in a `round` of the loops around its phases.
  Expr copyFor(const Expr& round) const {
    return round % schedule_.copies() * (schedule_.cluster * schedule_.shareOfBlock());
  }
  /// From there, for each of the sequences.
  Expr placeOf(const Expr& block, const Expr& point) const {
    return block * schedule_.shareOfBlock() + tile_[1] * schedule_.rowLength() + point;
  }

  /// Vectors of one chunk serve all the turns.
  Expr pipelineVectors(int buffer, const Expr& rounds) {
    const int64_t each = chunks_ > 1 ? schedule_.turns * chunks_ : 1;
    const int64_t points = schedule_.turns * tileRows;
    const Expr step = b_.newAxis(rounds * each), k = step % chunks_ * schedule_.tileK + k_;
    return b_.pipeline(problem_.stage.operandType, tile_[1], k_, step, chunks_ > 1 ? 2 : 1,
                       b_.load(buffer, copyFor(step / each) + placeOf(k / points, k % points),
                               k < schedule_.cluster * points));
  }

  /// Packs them as [matrix][tile of points][chunk][fold][row][k].
  void pipelineWeights(const Matmuls& matmuls, const Expr& unit, const Expr& repeats,
                       Pipelines& made) {
    const Exprs shared(routine_.tasks.begin(), routine_.tasks.end() - 1);
    const int64_t folds = std::ssize(matmuls.weights), tileK = schedule_.tileK;
    const Exprs axes = b_.newAxes(
        {countOf(shared), schedule_.cluster * schedule_.turns, chunks_, folds, tileRows, tileK});
    const Point source = Point()
                             .within(shared, axes[0])
                             .at({unit}, axes[1] * tileRows + axes[4])
                             .at({matmuls.k}, axes[2] * tileK + axes[5]);
    Expr weight = source.orZero(matmuls.weights[0]);
    for (int64_t fold = 1; fold < folds; ++fold)
      weight = where(equal(axes[3], fold), source.orZero(matmuls.weights[fold]), weight);

    const ElementType type = problem_.stage.operandType;
    const int64_t ofBlock = schedule_.turns * chunks_ * folds;
    const View view{b_.pack(type, axes, weight),
                    0,
                    {countOf(shared) * schedule_.cluster * ofBlock, tileRows, tileK},
                    {tileRows * tileK, tileK, 1}};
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
      const auto found = pipelines_.find(phase.range.axis.id());
      const Pipelines* pipelines = found == pipelines_.end() ? nullptr : &found->second;
      if (pipelines) {
        b_.gatherAcrossCluster(pipelines->buffer, copyFor(round), schedule_.shareOfBlock());
      }
      if (pipelines && sharesVectors()) b_.advance(pipelines->vectors);
      b_.loop(schedule_.turns,
              [&](const Expr& turn) { writeTile(phase, point, round, turn, pipelines); });
    }
  }

  Point tileOf(const Phase& phase, const Point& sequences, const Expr& turn) const {
    return sequences.at({phase.range.axis},
                        (rankOfBlock() * schedule_.turns + turn) * tileRows + tile_[0]);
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
                 const Pipelines* pipelines) {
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
    Exprs sums;
    for (const Routine::Fold* fold : folds) {
      sums.push_back(b_.tile({tile_[0], tile_[1]}, zeroOf(fold->tile.type())));
      point = point.with(fold->tile, sums.back());
    }
    keep(false);
    if (pipelines) multiply(sums, *pipelines);
    keep(true);
    // Every store reads the locals as they were before any.
    for (Expr& part : parts) part = b_.keep(point(part));
    for (size_t n = 0; n < stores.size(); ++n) {
      const Expr& element = std::get<Routine::Store>(stores[n].kind()).element;
      const Expr &value = parts[2 * n], &mask = parts[2 * n + 1];
      if (recurrence_.isVector(element.id())) {
        b_.store(arrays_[element.id()],
                 copyFor(round) + placeOf(rankOfBlock(), turn * tileRows + tile_[0]),
                 where(point.valid, value, 0));
      } else if (const Expr place = withLoads(element, turn); place.op() == Op::Load) {
        b_.store(place.id(), point(place.operand(0)), value, mask & point.valid);
      } else {
        b_.assign(place, where(mask, value, place));
      }
    }
  }

  void multiply(const Exprs& sums, const Pipelines& pipelines) {
    const Expr& streamed = pipelines.streamed;
    const auto multiplyChunk = [&](std::span<const Expr> kept, bool isFirst) {
      if (!sharesVectors()) b_.advance(pipelines.vectors);
      fetchAhead();
      for (size_t fold = 0; fold < sums.size(); ++fold) {
        const bool stays = fold < kept.size();
        if (!stays) b_.advance(streamed);
        b_.dot(sums[fold], stays ? kept[fold] : streamed, pipelines.vectors, k_, boolean(true));
        if (stays) continue;
        b_.waitForDots(1);
        if (!isFirst || fold > kept.size()) b_.release(streamed);
      }
    };
    multiplyChunk(pipelines.kept, true);
    b_.loop(chunks_ - 1, [&](const Expr&) { multiplyChunk({}, false); });
    b_.waitForDots();
    if (streamed.defined()) b_.release(streamed);
  }

  /// `expr` with the elements of the routine's arrays as loads.
  Expr withLoads(const Expr& expr, const Expr& turn) const {
    return rewrite(expr, [&](const Expr& node) {
      if (node.op() != Op::Variable || isTile(node)) return node;
      if (locals_[node.id()].defined()) return locals_[node.id()];
      const Expr own = (turn * tileRows + tile_[0]) * schedule_.sequences + tile_[1];
      return b_.load(arrays_[node.id()], node.id() == 0 ? node.operand(0) : own);
    });
  }

  const Problem& problem_;
  const Routine& routine_;
  const Recurrence& recurrence_;
  Schedule schedule_;
  int64_t chunks_;  ///< Of K
  Builder b_;
  std::array<Expr, 2> tile_;  ///< Points and sequences
  Expr k_;
  Expr matrix_;
  std::function<void()> fetchAhead_;    ///< What is yet to be loaded for the next step
  std::vector<int> arrays_;             ///< The buffers of the routine's
  Exprs locals_;                        ///< In their place, where a block has one tile of points
  std::map<int, Pipelines> pipelines_;  ///< By the id of their phase's axis
};

/// Nothing if the locals leave too little shared memory.
std::optional<Schedule> scheduleFor(const Problem& problem, const Recurrence& recurrence,
                                    int64_t sequences) {
  const auto& [stage, target, sizes] = problem;
  const int64_t tiles = divideUp(recurrence.points, tileRows);
  const int64_t turns = divideUp(tiles, target.largestCluster);
  Schedule schedule{sequences, static_cast<int>(divideUp(tiles, turns)), turns};

  const int64_t bytes = bytesOf(stage.operandType), phases = std::ssize(recurrence.matmuls);
  int64_t room = target.sharedBytes - 4096 - phases * schedule.vectorElements() * bytes;
  int array = 0;
  for (const Routine::Array& local : std::get<RoutineCall>(stage.anchor).routine().locals) {
    if (!recurrence.isVector(++array) && turns > 1)
      room -= turns * tileRows * sequences * bytesOf(local.type);
  }
  const int64_t line = 128 / bytes;
  // A row may be padded. Without copies of its own, a tile passes through registers.
  const auto bytesOfRows = [&](int64_t rows) {
    return rows * (schedule.tileK * bytes + bufferAlignment);
  };
  const int64_t deepest = line * (!target.asynchronousCopies           ? 2
                                  : usesMma(target, stage.operandType) ? 8
                                                                       : 4);
  for (int64_t chunks = divideUp(recurrence.points, deepest); schedule.tileK != line; ++chunks) {
    schedule.tileK = roundUp(divideUp(recurrence.points, chunks), line);
    const int64_t vectors = bytesOfRows(sequences * phases * (chunks > 1 ? 2 : 1));
    const int64_t fitting = (room - vectors) / bytesOfRows(tileRows);
    if (turns * chunks == 1 && fitting >= recurrence.folds) {
      schedule.kept = recurrence.folds;
      schedule.stages = 0;
      return schedule;
    }
    // Without TMA, threads hold the addresses of the weights beside the next chunk of the vectors.
    if (!target.tma && chunks > 1 && schedule.tileK > line) continue;
    schedule.stages = static_cast<int>(std::min<int64_t>(fitting / phases, 8));
    // The L2 cache gives a cluster only a quarter of the weights that it could multiply, so it is
    // worth cutting them into tiles of which some can stay.
    const int keepable = turns == 1 && phases == 1 && target.tma ? recurrence.folds - 1 : 0;
    if (schedule.stages < (schedule.tileK == line ? 2 : fewestStages + (keepable + 1) / 2))
      continue;
    schedule.kept = std::clamp(schedule.stages - fewestStages, 0, keepable);
    schedule.stages -= static_cast<int>(schedule.kept);
    return schedule;
  }
  return std::nullopt;
}

int64_t fewestSequences(const Stage& stage, const Target& target) {
  if (usesWarpgroupMma(target, stage.operandType)) return 8;
  const MmaInstruction* instruction = mmaInstructionOf(target, stage.operandType);
  return instruction ? instruction->lines : 16;
}

/// Fewer sequences make a step shorter, until the tasks are so many that they wait for SMs, or for
/// the L2 cache to give them all their weights.
Candidates candidatesOf(const Problem& problem, const Recurrence& recurrence) {
  const auto& [stage, target, sizes] = problem;
  const Exprs& tasks = std::get<RoutineCall>(stage.anchor).routine().tasks;
  const int64_t batch = sizeOf({tasks.back()}, sizes),
                matrices = sizeOf({tasks.begin(), tasks.end() - 1}, sizes);
  Candidates roomy, crowded;
  for (int64_t sequences = fewestSequences(stage, target); sequences <= 32; sequences *= 2) {
    const auto schedule = scheduleFor(problem, recurrence, sequences);
    if (!schedule) break;
    const int64_t blocks = matrices * divideUp(batch, sequences) * schedule->cluster;
    Candidates& list =
        blocks <= target.processors / (schedule->stages > 0 ? 2 : 1) ? roomy : crowded;
    list.emplace_back([=] { return RecurrenceWriter(problem, recurrence, *schedule).write(); });
    if (sequences >= batch) break;
  }
  roomy.insert(roomy.end(), crowded.rbegin(), crowded.rend());
  return roomy;
}

}  // namespace

Verdict acceptRecurrence(const Kernel& kernel, const Target& target) {
  const Stage& stage = kernel.stages[0];
  const auto* call = std::get_if<RoutineCall>(&stage.anchor);
  if (kernel.stages.size() > 1 || !call || !call->isBuiltIn() ||
      computeType(stage.operandType) != ElementType::Float32)
    return {};
  const auto recurrence = asRecurrence(stage, call->routine());
  if (!recurrence) return {};
  if (!scheduleFor({stage, target}, *recurrence, fewestSequences(stage, target)))
    return Refusal{"its state does not fit in shared memory"};
  return accepted(stage, target, [recurrence](const Problem& problem) {
    return candidatesOf(problem, *recurrence);
  });
}

}  // namespace smalti::internal::codegen
