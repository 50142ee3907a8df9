#pragma once

#include <list>

#include "engine/runtime/executor/executor.h"
#include "engine/runtime/runner/slots.h"

namespace smalti::internal::engine {

/// Called after each graph has run, with its tensors on the device. It may change the outputs.
using Observer =
    std::function<void(const Segment&, Executor&, TensorViews inputs, TensorViews outputs)>;

/// Finds the segment for a place in the script, and launches it on the slots. It looks first among
/// the shapes and values that the session has met, then at the guards of the segments that it has
/// used, and only then asks the model.
class Dispatcher {
 public:
  /// Numbers for which a segment's guard has held, and what follows from them. To evaluate an
  /// expression allocates, so that is done once.
  struct Case {
    Integers numbers;  ///< From Segment::spellCase
    Shapes binders;    ///< Of the graph's inputs that have no slot
    /// The pieces of the segment's results that its graph does not give, in order.
    std::vector<Datum> leftovers;
  };
  /// What the session keeps for a segment that it has run.
  struct Use {
    std::weak_ptr<const Segment> segment;
    std::optional<Executor> executor;
    std::optional<Executor> placer;
    Recent<Case> cases{Executor::mostPrepared};
    const Case* selected = nullptr;
  };
  /// A segment that admits the slots, with its executor's sizes selected.
  struct Match {
    std::shared_ptr<const Segment> segment;
    Use* use = nullptr;
  };

  Dispatcher(const ModelCode& model, Flights& flights, Workspace& workspace, Slots& slots);

  Match match(int position);
  /// For a segment that does not give the outputs. Returns the position of the next instruction.
  int runIntoSlots(const Match& found, const Observer& observe);
  /// Once the places of its outputs are set. Unless it `launches`, it only gets ready to.
  void launch(const Match& found, const Observer& observe, bool launches = true);
  /// Launches the placer of the segment's graph, on tensors that kernels can use in place.
  void launchPlacer(const Match& found, TensorViews inputs, std::span<std::byte* const> outputs);
  /// Between runs: lets go of the segments that the model has dropped.
  void dropStale();
  /// Once every run is complete: frees the arena and all that it keeps for segments.
  void release();

 private:
  bool recall(const Segment& segment, Use& use);
  bool tryGuard(const Segment& segment, Use& use);
  /// Sets the types and shapes in `operands_`. False if a slot holds no tensor.
  bool viewOperands(const Segment& segment, const Case& held);

  const ModelCode& model_;
  const ModelOutline& outline_;
  Flights& flights_;
  Workspace& workspace_;
  Slots& slots_;
  Reserve arena_;
  std::vector<std::list<Use>> uses_;  ///< By the position in the script; the last used first
  bool hasStaleUses_ = false;
  // Kept, so that a match allocates nothing.
  std::vector<TensorView> operands_;
  Integers numbers_;
};

}  // namespace smalti::internal::engine
