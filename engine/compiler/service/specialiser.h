#pragma once

#include "engine/compiler/service/trace_segment.h"
#include "importers/onnx/onnx_import.h"

namespace smalti::internal::engine {

using importers::Specialisation;

Declarations declarationsOf(const Graph& graph, const std::vector<Port>& ports);
/// The model's inputs, within the limits.
Declarations limitedInputs(const importers::OnnxModel& model, const Specialisation& limits);
/// The segment, not yet compiled, that a whole model's graph is.
Segment segmentOf(Graph graph);

/// A model's inputs in host memory, for the tools that want its graph without running it.
class HostOperands final : public Operands {
 public:
  explicit HostOperands(std::span<const Tensor> inputs) : inputs_(inputs) {}

  std::optional<TensorView> viewOf(SlotId slot) const override {
    return engine::viewOf(inputs_[slot]);
  }
  SlotTensor elementsOf(SlotId slot) override { return inputs_[slot]; }
  Provenance provenanceOf(SlotId) const override { return {}; }

 private:
  std::span<const Tensor> inputs_;
};

/// Makes the segment that a run needs, as general as the operators allow. Most models have one, for
/// all their inputs. Another is needed for each value that decides a shape, one for each set of
/// empty dimensions, and one with every size pinned for whatever else symbols do not cover.
class Specialiser {
 public:
  /// Where a run has come to, and what it is to be traced with.
  struct Request {
    int position = 0;
    /// For a model that is not one graph.
    Experience* experience = nullptr;
    /// For one that is: narrower limits than the model's, and a rewrite of the graph's ports.
    const Specialisation* limits = nullptr;
    std::function<void(Graph&)> adapt;
    /// Gets the limits of the last trace, which is the one that is returned.
    decltype(Specialisation::shapes)* traced = nullptr;
  };

  Specialiser(importers::OnnxModel model, Specialisation limits);

  const std::shared_ptr<const Script>& script() const { return script_; }
  const importers::OnnxModel& model() const { return model_; }
  const Specialisation& limits() const { return limits_; }
  /// As the model declares them, within the limits.
  const Declarations& inputs() const { return inputs_; }

  /// The graph for most inputs, unless none can be made before some are seen.
  std::optional<Graph> generalGraph() const;
  /// A segment that admits `operands`, not yet compiled.
  Segment specialise(Operands& operands, const Request& request) const;
  /// The graph of a segment that it once made, and that was then `traced` with those limits.
  Graph retrace(int position, const Segment& segment,
                const decltype(Specialisation::shapes)& traced) const;

 private:
  Segment trace(Operands& operands, const Request& request, Generality generality) const;
  void refuseUnsupportedNodes() const;

  importers::OnnxModel model_;
  Specialisation limits_;
  Declarations inputs_;
  std::shared_ptr<const Script> script_;
};

}  // namespace smalti::internal::engine
