#pragma once

// To the runtime every model is a script, whose Computes are done by segments. The usual model's
// script is one Compute, and one segment serves all its runs.

#include "engine/runtime/code/segment.h"
#include "engine/runtime/host_ops/host_steps.h"
#include "engine/runtime/state/bindings.h"

namespace smalti::internal::engine {

/// What holds for a model whatever its inputs.
struct ModelOutline {
  std::shared_ptr<const Device> device;
  /// Both include the ports of the states.
  Declarations inputs;
  Declarations outputs;
  StateBindings states;
  /// Unless it is replaced, the script of a model that is one graph.
  std::shared_ptr<const Script> script = importers::scriptOfOneGraph();
  std::vector<HostStep> hostSteps;  ///< From hostStepsOf
  /// As the API's Options have them.
  bool stepByStep = false;
  int64_t mostRunBytes = INT64_MAX;
};

/// A model on a device. Any number of threads may share it.
class ModelCode {
 public:
  virtual ~ModelCode() = default;

  virtual const ModelOutline& outline() const = 0;
  /// A segment that starts with the Compute at `position` and admits `operands`. A runner goes on
  /// using it for as long as the model keeps it. Throws if there can be none.
  virtual std::shared_ptr<const Segment> segmentFor(int position, Operands& operands) const = 0;
  /// What a constant slot of the script holds, in host memory.
  virtual const Content& constant(SlotId slot) const = 0;
};

}  // namespace smalti::internal::engine
