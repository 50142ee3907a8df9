// Pipelines that the consumer fetches for itself, ahead of their use. Only the tile taken last can
// be read, so the one barrier that publishes a tile also frees the stage of the one before:
//
//   asynchronous copies                       through registers
//   wait until tile n has landed              store the registers to stage n % 2
//   barrier                                   barrier
//   start tile n + stages - 1                 load tile n + 1 into the registers
//   use tile n                                use tile n
//
// A warpgroup's MMA may still be reading the tile before the last, so its stores need a barrier
// before them too.

#include <algorithm>
#include <numeric>
#include <utility>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/tile/analysis.h"

namespace smalti::internal::codegen {
namespace {

using ir::Value;

/// The threads that share a row. With 16, GEMMs that gather take up to 24% longer on an H100.
constexpr int64_t mostAcross = 32;

/// Up to sixteen bytes of a tile's row.
struct Chunk {
  Expr row, column;
  int64_t length;
  Expr exists;
};

/// Those of this thread. Neighbouring threads take neighbouring chunks. In rows that are not
/// aligned, a chunk is what one load can move, so that each load of a warp uses whole sectors.
std::vector<Chunk> chunksOf(const Pipeline& pipeline, const PipelinePlan& staging,
                            const Expr& self) {
  int64_t length = std::gcd(staging.columns, bufferAlignment / bytesOf(staging.type));
  int64_t threads = lengthOf(self);
  if (!staging.asynchronous && !staging.transposed && bytesOf(staging.type) == 2 &&
      copiesRows(pipeline)) {
    threads = std::gcd(threads, mostAcross);
    const Expr element = elementOf(pipeline);
    length = std::gcd(length,
                      widestVectorOf(element.operand(0), element.mask(), pipeline.tile.operand(1)));
  }
  const int64_t across = std::gcd(staging.columns / length, threads);
  const int64_t down = lengthOf(self) / across;
  const int64_t turns = divideUp(staging.rows, down);
  std::vector<Chunk> chunks;
  for (int64_t turn = 0; turn < turns; ++turn) {
    // To store a transpose in vectors, a thread needs neighbouring rows.
    const Expr row =
        staging.transposed ? self / across * turns + turn : self / across + turn * down;
    for (int64_t left = 0; left < staging.columns; left += across * length) {
      chunks.push_back({row, self % across * length + left, length, row < staging.rows});
    }
  }
  return chunks;
}

/// How many elements of a chunk lie before the end of their view's row.
Expr lengthInside(const Pipeline& pipeline, const Chunk& chunk) {
  const Expr& extent = viewOf(pipeline)->extents.back();
  if (knownMultiple(extent) % chunk.length == 0) return chunk.length;
  return minimum(extent - coordinatesOf(pipeline, 0, chunk.column).origin.back(), chunk.length);
}

class Prefetcher : public CopyLowering {
 public:
  explicit Prefetcher(Thread& thread) : thread_(thread), f_(thread.f) {
    std::vector<int> copied;
    int groups = 0;
    for (int pipeline = 0; pipeline < thread.plan.pipelines.size(); ++pipeline) {
      rings_.push_back({f_.allocate(thread.word(0)), f_.allocate(thread.word(0))});
      if (!thread.plan.pipelines[pipeline].asynchronous) continue;
      copied.push_back(pipeline);
      groups = std::max(groups, aheadOf(pipeline));
    }
    // Other threads may still be reading the last tiles of the task before.
    if (thread.program.config.persistent) thread.syncConsumer();
    f_.loop(thread.word(groups), [&](Value step) {
      for (const int pipeline : copied) {
        f_.ifThen(f_.less(step, thread.word(aheadOf(pipeline))),
                  [&] { startCopies(pipeline, step, step); });
      }
      if (!copied.empty()) thread.vendor->commitCopies();
    });
    for (const int pipeline : thread.plan.pipelinesWith(Fetch::Prefetch)) {
      if (!thread.plan.pipelines[pipeline].asynchronous) loadRegisters(pipeline, thread.word(0));
    }
  }

  void advance(const std::vector<int>& pipelines) override {
    std::vector<int> held;
    bool overwrites = false, feedsWarpgroups = false;
    int ahead = INT32_MAX;
    for (const int pipeline : pipelines) {
      const PipelinePlan& plan = thread_.plan.pipelines[pipeline];
      Ring& ring = rings_[pipeline];
      const Value stage = f_.read(ring.stage);
      const Value next = f_.add(stage, thread_.word(1));
      thread_.pointAt(pipeline, stage);
      f_.write(ring.stage,
               f_.select(f_.equal(next, thread_.word(plan.stages)), thread_.word(0), next));
      f_.write(ring.step, f_.add(f_.read(ring.step), thread_.word(1)));
      if (plan.asynchronous) {
        drained_.push_back(pipeline);
        ahead = std::min(ahead, aheadOf(pipeline));
      } else {
        held.push_back(pipeline);
        feedsWarpgroups |=
            mmaKindOf(thread_.program, thread_.target, plan.type) == MmaKind::Warpgroup;
        overwrites |= (plan.stages == 1 || feedsWarpgroups) && stepsOf(pipeline).integer() != 1;
      }
    }

    if (overwrites) thread_.syncConsumer();
    for (const int pipeline : held) {
      storeVectors(thread_, writesOf(pipeline),
                   [&](size_t vector) { return f_.read(rings_[pipeline].held[vector]); });
    }
    if (feedsWarpgroups) thread_.vendor->publishStores();
    // Every advance ends a group of copies, so at least this many have ended since the tiles' own.
    if (!drained_.empty()) thread_.vendor->waitForCopies(ahead - 1);
    thread_.syncConsumer();
    for (const int pipeline : held) {
      if (stepsOf(pipeline).integer() != 1) loadRegisters(pipeline, f_.read(rings_[pipeline].step));
    }
  }

  void refill() override {
    if (drained_.empty()) return;
    for (const int pipeline : std::exchange(drained_, {})) {
      const int stages = thread_.plan.pipelines[pipeline].stages;
      if (aheadOf(pipeline) == stages) continue;
      const Ring& ring = rings_[pipeline];
      const Value base = thread_.memories[thread_.memoryOfPipeline(pipeline)].base;
      const Value current = f_.read(base);
      // The ring is at the next tile, and the free stage is that of the one before the current.
      const Value free = f_.subtract(f_.read(ring.stage), thread_.word(2));
      startCopies(
          pipeline, f_.add(f_.read(ring.step), thread_.word(stages - 2)),
          f_.select(f_.less(free, thread_.word(0)), f_.add(free, thread_.word(stages)), free));
      f_.write(base, current);
    }
    thread_.vendor->commitCopies();
  }

 private:
  /// Slots.
  struct Ring {
    Value step, stage;
    ir::Values held;
  };

  /// How many tiles of a pipeline are on their way before it first advances.
  int aheadOf(int pipeline) const {
    const int stages = thread_.plan.pipelines[pipeline].stages;
    return thread_.program.pipelines[pipeline].step.extent().integer() == stages ? stages
                                                                                 : stages - 1;
  }

  Value stepsOf(int pipeline) {
    return f_.convert(evaluate(thread_, thread_.program.pipelines[pipeline].step.extent()),
                      thread_.lane.type());
  }

  std::vector<Write> writesOf(int pipeline) const {
    const Pipeline& source = thread_.program.pipelines[pipeline];
    const PipelinePlan& plan = thread_.plan.pipelines[pipeline];
    const Expr element = thread_.lowered(elementOf(source));
    std::vector<Write> writes;
    for (const Chunk& chunk : chunksOf(source, plan, thread_.plan.distribution.thread)) {
      for (int64_t next = 0; next < chunk.length; ++next) {
        const Expr column = chunk.column + next;
        const Expr value = substitute(element, source.tile.operands(), {chunk.row, column});
        writes.push_back({thread_.memoryOfPipeline(pipeline), plan.offsetOf(chunk.row, column),
                          guard(value, chunk.exists), chunk.exists});
      }
    }
    return writes;
  }

  /// This and the next do nothing for a `step` past the pipeline's end.
  void startCopies(int pipeline, Value step, Value stage) {
    const Pipeline& source = thread_.program.pipelines[pipeline];
    const PipelinePlan& plan = thread_.plan.pipelines[pipeline];
    // A predicate, since a branch would keep the assembler from mixing these with the MMAs.
    const Value wanted = f_.less(step, stepsOf(pipeline));
    thread_.bind(source.step, step);
    thread_.pointAt(pipeline, stage);
    const Expr element = elementOf(source);
    for (const Chunk& chunk : chunksOf(source, plan, thread_.plan.distribution.thread)) {
      const Expr first = substitute(element, source.tile.operands(), {chunk.row, chunk.column});
      const bool reads = first.op() == Op::Load;
      const Expr bytes =
          reads ? where(first.mask(), lengthInside(source, chunk) * bytesOf(plan.type), 0) : 0;
      const Address from =
          globalAddressOf(thread_, viewOf(source)->buffer, reads ? first.operand(0) : 0);
      const Address to = sharedAddressOf(thread_, thread_.memoryOfPipeline(pipeline),
                                         plan.offsetOf(chunk.row, chunk.column));
      thread_.vendor->startCopy(to, from, f_.convert(evaluate(thread_, bytes), step.type()),
                                f_.bitAnd(wanted, evaluate(thread_, chunk.exists)));
    }
  }

  void loadRegisters(int pipeline, Value step) {
    if (thread_.program.pipelines[pipeline].step.extent().integer() == 0) return;
    f_.ifThen(f_.less(step, stepsOf(pipeline)), [&] {
      thread_.bind(thread_.program.pipelines[pipeline].step, step);
      const ir::Values vectors = computeVectors(thread_, writesOf(pipeline));
      ir::Values& held = rings_[pipeline].held;
      for (size_t vector = 0; vector < vectors.size(); ++vector) {
        if (vector == held.size()) held.push_back(f_.allocate(vectors[vector].type()));
        f_.write(held[vector], vectors[vector]);
      }
    });
  }

  Thread& thread_;
  ir::Function& f_;
  std::vector<Ring> rings_;
  std::vector<int> drained_;
};

}  // namespace

std::unique_ptr<CopyLowering> createPrefetcher(Thread& thread) {
  return std::make_unique<Prefetcher>(thread);
}

}  // namespace smalti::internal::codegen
