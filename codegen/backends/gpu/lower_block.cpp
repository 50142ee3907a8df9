#include <algorithm>
#include <numeric>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/backends/gpu/ring.h"
#include "codegen/tile/analysis.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

using ir::Value;

/// Named barrier 0 is the whole block's, and each consumer has one after it; these follow.
constexpr int firstTurnBarrier = 8;
constexpr int sectorBytes = 32;
/// Stores that are lowered together hold eight registers for each, as of a bias or a scale.
constexpr int64_t mostColumnLoads = 5;

Value clusterCount(Thread& thread) {
  return thread.f.divide(thread.vendor->blockCount(), thread.word(thread.plan.cluster));
}

Value taskCount(Thread& thread) {
  return thread.f.convert(evaluate(thread, thread.program.task.extent()), thread.lane.type());
}

class ConsumerLowering {
 public:
  explicit ConsumerLowering(Thread& thread)
      : thread_(thread),
        f_(thread.f),
        program_(thread.program),
        barriers_(placeBarriers(program_)) {}

  void run() {
    const BlockPlan& plan = thread_.plan;
    // A loop over tasks must not wait each time round.
    if (program_.config.persistent) waitForPredecessor();
    // Slots that count the tiles of this consumer's earlier tasks, where tasks may differ in that.
    ir::Values earlierTiles;
    for (size_t count = program_.pipelines.size(); count > 0 && !program_.taskValues.empty();
         --count)
      earlierTiles.push_back(f_.allocate(thread_.word(0)));
    SMALTI_CHECK(earlierTiles.empty() || program_.config.consumers == 1);
    if (program_.config.staggered) {
      SMALTI_CHECK(program_.config.consumers == 1 && plan.producers == std::ssize(plan.pipelines));
      f_.ifThen(f_.less(thread_.word(program_.config.warps - 5), thread_.warp),
                [&] { passTurn(); });
    }
    if (plan.gatherBarriers >= 0) gathers_.emplace(thread_, 2, thread_.word(0));

    forEachTask(thread_, thread_.consumer, program_.config.consumers, [&](Value ordinal) {
      ordinal_ = ordinal;
      for (const Dot* dot : statementsOf<Dot>(program_)) {
        if (!mma_.contains(kindOf(*dot))) mma_[kindOf(*dot)] = createMma(kindOf(*dot));
      }
      // Leading statements that read only constants overlap the kernel before.
      const auto first = std::find_if(program_.body.begin(), program_.body.end(),
                                      [&](const Statement& next) { return !isEarly(next); });
      lower({program_.body.begin(), first});
      if (!program_.config.persistent) waitForPredecessor();
      withTaskValues(thread_, true, [&] {
        startPipelines(earlierTiles);
        lower({first, program_.body.end()});
      });
    });
  }

 private:
  void startPipelines(const ir::Values& earlierTiles) {
    const BlockPlan& plan = thread_.plan;
    for (size_t pipeline = 0; pipeline < program_.pipelines.size(); ++pipeline) {
      const Value steps = f_.convert(evaluate(thread_, program_.pipelines[pipeline].step.extent()),
                                     ordinal_.type());
      const Value before =
          earlierTiles.empty() ? f_.multiply(ordinal_, steps) : f_.read(earlierTiles[pipeline]);
      if (!earlierTiles.empty()) f_.write(earlierTiles[pipeline], f_.add(before, steps));
      const int stages = plan.pipelines[pipeline].stages;
      states_.push_back(
          {{thread_, stages, before}, {thread_, stages, before}, f_.allocate(thread_.word(0))});
    }
    for (const PipelinePlan& pipeline : plan.pipelines) {
      if (!copies_.contains(pipeline.fetch)) copies_[pipeline.fetch] = createCopies(pipeline.fetch);
    }
  }

  MmaKind kindOf(const Dot& dot) const {
    return mmaKindOf(program_, thread_.target, operandTypeOf(program_, dot));
  }

  std::unique_ptr<MmaLowering> createMma(MmaKind kind) {
    if (kind == MmaKind::Warpgroup) return thread_.vendor->warpgroupMma(thread_);
    if (kind == MmaKind::Warp) return createWarpMma(thread_);
    return createMultiplyAdds(thread_);
  }

  std::unique_ptr<CopyLowering> createCopies(Fetch fetch) {
    if (fetch == Fetch::Tma) return thread_.vendor->tmaCopies(thread_, states_);
    if (fetch == Fetch::OnDemand) return createOnDemandCopies(thread_, states_);
    return createPrefetcher(thread_);
  }

  bool isEarly(const Statement& statement) const {
    // A hint reads nothing, whatever buffer it names.
    bool early = std::holds_alternative<Assign>(statement.kind()) ||
                 std::holds_alternative<Prefetch>(statement.kind());
    forEachNode(expressionsOf(statement), [&](const Expr& node) {
      early &= node.op() != Op::Load || program_.buffers[node.id()].constant;
    });
    return early && program_.taskValues.empty();
  }

  void waitForPredecessor() {
    if (!thread_.target.dependentLaunch) return;
    // A kernel with no shared memory to speak of leaves room for the next to prefetch beside the
    // one before.
    const bool light = program_.pipelines.empty();
    if (light) thread_.vendor->releaseSuccessor();
    thread_.vendor->waitForPredecessor();
    if (!light) thread_.vendor->releaseSuccessor();
  }

  /// Runs of Stores, of Advances and of Dots are lowered together.
  void lower(std::span<const Statement> statements) {
    while (!statements.empty()) {
      const Statement& first = statements.front();
      const auto end = std::find_if(statements.begin() + 1, statements.end(),
                                    [&](const Statement& next) { return !joins(first, next); });
      if (!std::holds_alternative<Dot>(first.kind())) refill();
      if (barriers_.contains(&first)) thread_.syncConsumer();
      run_ = {statements.begin(), end};
      std::visit([&](const auto& kind) { lower(kind); }, first.kind());
      statements = {end, statements.end()};
    }
    refill();
  }

  /// A Dot that follows an Advance does this itself, once it is under way.
  void refill() {
    for (const auto& [fetch, copies] : copies_) copies->refill();
  }

  bool joins(const Statement& first, const Statement& next) const {
    if (first.index() != next.index() || barriers_.contains(&next)) return false;
    if (const auto* advance = std::get_if<Advance>(&next.kind())) {
      return std::none_of(&first, &next, [&](const Statement& earlier) {
        return std::get<Advance>(earlier.kind()).pipeline == advance->pipeline;
      });
    }
    if (!std::holds_alternative<Store>(first.kind()))
      return std::holds_alternative<Dot>(first.kind());
    const int64_t held = columnLoadsOf({&first, &next + 1});
    return axesOf(first) == axesOf(next) &&
           held <= std::max(mostColumnLoads, columnLoadsOf({&first, &next}));
  }

  /// How many loads of these Stores are the same down the columns of an accumulator.
  int64_t columnLoadsOf(std::span<const Statement> stores) const {
    const Exprs axes = axesOf(stores.front());
    if (axes.size() != 2 || thread_.plan.accumulators == 0) return 0;
    const Exprs values =
        mapped(stores, [](const Statement& it) { return std::get<Store>(it.kind()).value; });
    return std::ranges::count_if(nodesOf(values, Op::Load), [&](const Expr& read) {
      return tileAxesOf(program_, {read.operand(0)}) == Exprs{axes[1]};
    });
  }

  Exprs axesOf(const Statement& statement) const {
    return tileAxesOf(program_, expressionsOf(statement));
  }

  void lower(const Assign& assign) {
    thread_.write(assign.tile,
                  evaluate(thread_, thread_.atElements(assign.value, assign.tile.operands())));
  }

  void lower(const Store&) {
    const Exprs axes = axesOf(run_.front());
    const Distribution& distribution = thread_.plan.distribution;
    // Element by element, so that what the outputs share is not held for long.
    std::vector<Write> writes(distribution.countOf(axes) * run_.size());
    // And down a few columns at a time, if the rows would all hold on to what they load alike.
    const int64_t count = distribution.countOf(axes);
    const int64_t width = axes.size() == 2 ? distribution.countOf({axes[1]}) : 1;
    const int64_t band = width > 1 && columnLoadsOf(run_) > 0 ? std::gcd(width, 8) : width;
    const auto turnOf = [&](int64_t element) {
      return (element % width / band * (count / width) + element / width) * band + element % band;
    };
    for (size_t output = 0; output < run_.size(); ++output) {
      const auto& next = std::get<Store>(run_[output].kind());
      const Exprs offsets = thread_.atElements(next.offset, axes);
      const Exprs values = thread_.atElements(next.value, axes);
      const Exprs masks = thread_.atElements(next.mask & distribution.ownerOf(axes), axes);
      for (size_t element = 0; element < values.size(); ++element) {
        writes[turnOf(element) * run_.size() + output] = {next.buffer, offsets[element],
                                                          values[element], masks[element]};
      }
    }
    std::erase_if(writes, [](const Write& write) { return isTrue(!write.mask); });
    store(thread_, writes);
  }

  void lower(const ReduceTile& reduce) { lowerReduce(thread_, reduce); }

  void lower(const Loop& loop) {
    f_.loop(evaluate(thread_, loop.counter.extent()), [&](Value counter) {
      thread_.bind(loop.counter, counter);
      lower(loop.body);
    });
  }

  void lower(const When& when) {
    Value any;
    const Exprs axes = tileAxesOf(program_, {when.condition});
    for (const Value holds :
         evaluate(thread_,
                  axes.empty() ? Exprs{when.condition} : thread_.atElements(when.condition, axes)))
      any = any.defined() ? f_.bitOr(any, holds) : holds;
    f_.ifThen(any, [&] { lower(when.body); });
  }

  void lower(const Prefetch& hint) {
    const Memory& memory = thread_.memories[hint.buffer];
    Exprs offsets;
    for (const Expr& offset : thread_.atElements(hint.offset * bytesOf(memory.type),
                                                 tileAxesOf(program_, {hint.offset}))) {
      // One hint serves a run of neighbours.
      const auto step = offsets.empty() ? std::nullopt : (offset - offsets.back()).integer();
      if (!(step >= 0 && step < sectorBytes)) offsets.push_back(offset);
    }
    for (const Value offset : evaluate(thread_, offsets)) {
      thread_.vendor->prefetchGlobal(f_.advance(memory.base, offset));
    }
  }

  void lower(const Advance&) {
    std::map<Fetch, std::vector<int>> taken;
    for (const Statement& statement : run_) {
      const int pipeline = std::get<Advance>(statement.kind()).pipeline;
      taken[thread_.plan.pipelines[pipeline].fetch].push_back(pipeline);
    }
    for (const auto& [fetch, pipelines] : taken) copies_.at(fetch)->advance(pipelines);
  }

  void lower(const Release& release) {
    copies_.at(thread_.plan.pipelines[release.pipeline].fetch)->release(release.pipeline);
  }

  void lower(const Dot& first) {
    std::vector<Dot> dots;
    for (const Statement& statement : run_) dots.push_back(std::get<Dot>(statement.kind()));
    mma_.at(kindOf(first))->start(dots, [&] {
      refill();
      if (program_.config.staggered) thread_.vendor->barrier(turnOf(0), 2 * warpgroupThreads);
    });
    if (program_.config.staggered) passTurn();
  }

  /// The barrier at which a warpgroup, this one or a `later`, waits for its turn to start Dots.
  Value turnOf(int later) {
    const Value group = f_.add(f_.divide(thread_.warp, thread_.word(4)), thread_.word(later));
    return f_.add(f_.remainder(group, thread_.word(program_.config.warps / 4)),
                  thread_.word(firstTurnBarrier));
  }

  void passTurn() { thread_.vendor->arriveAtBarrier(turnOf(1), 2 * warpgroupThreads); }

  void lower(const WaitForDots& wait) {
    for (const auto& [kind, mma] : mma_) mma->wait(wait.pending);
  }

  void lower(const SumAcrossCluster& sum) {
    if (thread_.plan.ranks > 1) return lowerSumInBlock(thread_, sum);
    thread_.vendor->sumAcrossCluster(thread_, sum);
  }

  void lower(const GatherAcrossCluster& gather) {
    const auto [barrier, parity] = gathers_.value().take();
    thread_.vendor->gatherAcrossCluster(thread_, gather, barrier, parity);
  }

  void lower(const PingPong& pingPong) {
    const int twoConsumers = 2 * program_.config.warps * thread_.target.warpThreads;
    const auto barrierOf = [&](Value consumer) {
      return f_.add(consumer, thread_.word(firstTurnBarrier));
    };
    f_.ifThen(f_.notEqual(ordinal_, thread_.word(0)),
              [&] { thread_.vendor->barrier(barrierOf(thread_.consumer), twoConsumers); });
    lower(pingPong.body);
    const Value task = f_.convert(thread_.bindings.at(program_.task), ordinal_.type());
    f_.ifThen(f_.less(f_.add(task, clusterCount(thread_)), taskCount(thread_)), [&] {
      const Value next = f_.add(thread_.consumer, thread_.word(1));
      thread_.vendor->arriveAtBarrier(
          barrierOf(f_.remainder(next, thread_.word(program_.config.consumers))), twoConsumers);
    });
  }

  Thread& thread_;
  ir::Function& f_;
  const Program& program_;
  const Barriers barriers_;
  std::optional<RingCursor> gathers_;
  Value ordinal_;
  std::vector<PipelineState> states_;
  std::map<MmaKind, std::unique_ptr<MmaLowering>> mma_;
  std::map<Fetch, std::unique_ptr<CopyLowering>> copies_;
  std::span<const Statement> run_;
};

}  // namespace

void forEachTask(Thread& thread, Value first, int stride, const std::function<void(Value)>& body) {
  ir::Function& f = thread.f;
  const Value start = f.divide(thread.vendor->blockIndex(), thread.word(thread.plan.cluster));
  if (!thread.program.config.persistent) {
    thread.bind(thread.program.task, start);
    return body(thread.word(0));
  }
  const Value ordinal = f.allocate(first);
  const auto task = [&] { return f.add(start, f.multiply(f.read(ordinal), clusterCount(thread))); };
  f.loopWhile([&] { return f.less(task(), taskCount(thread)); },
              [&] {
                thread.bind(thread.program.task, task());
                body(f.read(ordinal));
                f.write(ordinal, f.add(f.read(ordinal), thread.word(stride)));
              });
}

void withTaskValues(Thread& thread, bool wholeWarp, const std::function<void()>& body) {
  ir::Function& f = thread.f;
  // The assembler must know that loops and branches on these do not diverge.
  const auto asWord = [&](Value value) {
    const Value word = f.convert(value, thread.lane.type());
    return wholeWarp ? thread.vendor->uniform(word) : word;
  };
  const auto work = [&] {
    for (std::span<const TaskValue> rest = thread.program.taskValues; !rest.empty();) {
      // Those that do not read each other go together, so that they share their loads.
      Exprs axes, together;
      for (; !rest.empty() && !containsAny(rest[0].value, axes); rest = rest.subspan(1)) {
        axes.push_back(rest[0].axis);
        together.push_back(rest[0].value);
      }
      const ir::Values values = evaluate(thread, together);
      for (size_t n = 0; n < axes.size(); ++n) thread.bind(axes[n], asWord(values[n]));
    }
    body();
  };
  if (isTrue(thread.program.works)) return work();
  SMALTI_CHECK(!thread.program.taskValues.empty());
  f.ifThen(f.notEqual(asWord(evaluate(thread, thread.program.works)), thread.word(0)), work);
}

void lowerConsumer(Thread& thread) { ConsumerLowering(thread).run(); }

}  // namespace smalti::internal::codegen
