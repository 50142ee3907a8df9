#pragma once

// Pipelines that the consumer fetches for itself, ahead of their use. Only the tile taken last can
// be read, so the one barrier that publishes a tile also frees the stage of the one before:
//
//   asynchronous copies                       through registers
//   wait until tile n has landed              store the registers to stage n % 2
//   barrier                                   barrier
//   start tile n + stages - 1                 load tile n + 1 into the registers
//   use tile n                                use tile n

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

class Prefetcher : public CopyLowering {
 public:
  /// Starts the first tiles of the task that is bound.
  explicit Prefetcher(Thread& thread);

  void advance(const std::vector<int>& pipelines) override;
  void refill() override;

 private:
  /// Slots.
  struct Ring {
    ir::Value step, stage;
    ir::Values held;
  };

  /// How many tiles of a pipeline are on their way before it first advances.
  int aheadOf(int pipeline) const;
  ir::Value stepsOf(int pipeline);
  std::vector<Write> writesOf(int pipeline) const;
  /// These two do nothing for a `step` past the pipeline's end.
  void startCopies(int pipeline, ir::Value step, ir::Value stage);
  void loadRegisters(int pipeline, ir::Value step);

  Thread& thread_;
  ir::Function& f_;
  std::vector<Ring> rings_;
  std::vector<int> drained_;
};

}  // namespace smalti::internal::codegen
