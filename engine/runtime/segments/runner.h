#pragma once

#include "engine/runtime/executor/executor.h"
#include "engine/runtime/segments/segmented_model.h"

namespace smalti::internal::engine {

/// Runs a segmented model, for one thread at a time. The model outlives it.
class Runner {
 public:
  /// Called after each graph has run, with its tensors. It may change the outputs.
  using Observer =
      std::function<void(const Segment&, Executor&, TensorViews inputs, TensorViews outputs)>;

  explicit Runner(const SegmentedModel& model);

  Workspace& workspace() { return workspace_; }

  /// Checks the inputs against the model's declarations. The outputs may share memory with the
  /// inputs, the model and each other, and must not outlive this.
  Contents run(Contents inputs, const Observer& observer = {});

 private:
  const Content& read(SlotId slot) const;
  Contents runScript(Contents inputs, const Observer& observer);
  /// These return the position of the next instruction.
  int runSegment(int position, const Observer& observer);
  int runOnHost(int position);
  Sequence runGraph(const std::shared_ptr<const Segment>& segment, const SymbolValues& symbols,
                    const Observer& observer);

  const SegmentedModel& model_;
  const Script& script_;
  Workspace workspace_;
  Contents slots_;
  std::map<std::weak_ptr<const Segment>, Executor, std::owner_less<>> executors_;
};

}  // namespace smalti::internal::engine
