#pragma once

#include "codegen/backends/gpu/evaluate.h"

namespace smalti::internal::codegen {

/// A thread's place in a pipeline's ring of stages. The n-th tile of a block lies in stage
/// n % stages, in round n / stages.
class RingCursor {
 public:
  struct Place {
    ir::Value stage;
    ir::Value parity;  ///< Of the round
  };

  /// At the first tile of the task that has `ordinal` others before it in this block.
  RingCursor(Thread& thread, int pipeline, ir::Value ordinal)
      : thread_(&thread), stages_(thread.word(thread.plan.pipelines[pipeline].stages)) {
    ir::Function& f = thread.f;
    ir::Value before = ordinal;
    if (ordinal.integer() != 0) {
      const ir::Value steps = evaluate(thread, thread.program.pipelines[pipeline].step.extent());
      before = f.multiply(ordinal, f.convert(steps, ordinal.type()));
    }
    stage_ = f.allocate(f.remainder(before, stages_));
    parity_ = f.allocate(f.bitAnd(f.divide(before, stages_), thread.word(1)));
  }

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

}  // namespace smalti::internal::codegen
