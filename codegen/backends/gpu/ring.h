#pragma once

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// A thread's place in a pipeline's ring of stages. The n-th tile of a block lies in stage
/// n % stages, in round n / stages.
class RingCursor {
 public:
  struct Place {
    ir::Value stage;
    ir::Value parity;  ///< Of the round
  };

  /// At the tile that has `count` before it.
  RingCursor(Thread& thread, int stages, ir::Value count)
      : thread_(&thread),
        stages_(thread.word(stages)),
        stage_(thread.f.allocate(thread.f.remainder(count, stages_))),
        parity_(
            thread.f.allocate(thread.f.bitAnd(thread.f.divide(count, stages_), thread.word(1)))) {}

  /// Gives the current place and moves on, without dividing: this is in every innermost loop.
  Place take() {
    ir::Function& f = thread_->f;
    const Place place{f.read(stage_), f.read(parity_)};
    const ir::Value next = f.add(place.stage, thread_->word(1));
    const ir::Value wraps = f.equal(next, stages_);
    f.write(stage_, f.select(wraps, thread_->word(0), next));
    f.write(parity_, f.bitXor(place.parity, f.convert(wraps, next.type())));
    return place;
  }

 private:
  Thread* thread_;
  ir::Value stages_;
  ir::Value stage_;
  ir::Value parity_;
};

/// Where a consumer is in a pipeline.
struct PipelineState {
  RingCursor taken;     ///< At the next tile to take
  RingCursor released;  ///< At the next to give back
  ir::Value step;       ///< A slot: how many tiles this task has taken, if they are computed
};

}  // namespace smalti::internal::codegen
