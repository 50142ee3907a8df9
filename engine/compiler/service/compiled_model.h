#pragma once

#include "engine/compiler/service/specialiser.h"
#include "engine/runtime/state/bindings.h"
#include "ops/support/fork.h"

namespace smalti::internal::engine {

class SegmentedModel;

/// An ONNX model on a device. Any number of threads may share it.
class CompiledModel {
 public:
  /// Give it the only copy of `model`, and weights that it needs no more are freed as it packs
  /// them.
  CompiledModel(importers::OnnxModel model, const importers::Specialisation& limits,
                std::shared_ptr<const Device> device, Settings settings,
                const StateNames& states = {});

  /// Both include the ports of the states.
  const Declarations& inputs() const { return inputs_; }
  const Declarations& outputs() const { return outputs_; }
  const StateBindings& states() const { return states_; }
  const std::shared_ptr<const Device>& device() const { return device_; }

  /// Null for a model that is one graph, for which the rest are.
  const SegmentedModel* segmented() const { return segmented_.get(); }

  /// The graph that runs these inputs. For `padded`, see growInPlace.
  std::shared_ptr<const CompiledGraph> graphFor(TensorViews inputs, bool padded = false) const;
  /// Whether a run of that graph fails if the caches are padded.
  bool needsFullCaches(const CompiledGraph& graph) const {
    return graph.model().graph.outputs.size() > outputs_.size();
  }
  /// Whether that depends on more than their shapes.
  bool needsValues() const { return specialiser_ && specialiser_->needsValues(); }
  /// The graph for most inputs as it is imported, if it has free dimensions.
  std::optional<Graph> symbolicGraph() const {
    return general_ && specialiser_ ? specialiser_->generalGraph() : std::nullopt;
  }

 private:
  std::shared_ptr<const CompiledGraph> compiled(const importers::Specialisation& specialisation,
                                                bool isStep, bool padded) const;
  /// Decides how the states that grow are stored, and says whether there are any.
  bool arrangeCaches();

  std::shared_ptr<const Device> device_;
  Settings settings_;
  std::optional<Specialiser> specialiser_;  ///< Dropped, with its weights, if it cannot be needed
  std::shared_ptr<const CompiledGraph> general_;
  std::shared_ptr<const SegmentedModel> segmented_;
  std::string generalKey_;
  Declarations inputs_;
  Declarations outputs_;
  StateBindings states_;
  std::shared_ptr<WeightStore::Commons> weights_;  ///< Only if a state grows

  mutable ops::ForkSafeMutex mutex_;
  mutable Recent<std::pair<std::string, std::shared_ptr<const CompiledGraph>>> special_;
};

}  // namespace smalti::internal::engine
