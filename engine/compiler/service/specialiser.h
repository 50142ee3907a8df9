#pragma once

#include "engine/runtime/executor/executor.h"
#include "importers/onnx/onnx_import.h"

namespace smalti::internal::engine {

using importers::Declarations;

Declarations declarationsOf(const Graph& graph, const std::vector<Port>& ports);

/// Decides which graphs to make of an ONNX model. Most models have one, for all their inputs.
/// Another is needed for each value of an input that decides a shape; and one with every dimension
/// pinned for sizes that the symbolic graph does not cover, such as an empty batch.
class Specialiser {
 public:
  Specialiser(importers::OnnxModel model, importers::Specialisation limits);

  const importers::OnnxModel& model() const { return model_; }
  /// As the model declares them, within the limits.
  const Declarations& inputs() const { return inputs_; }
  bool needsValues() const { return !byValue_.empty(); }
  bool hasFreeDimensions() const;

  /// Null, unless the model must run in segments; then the functions below do not serve it.
  std::shared_ptr<const importers::Script> script() const;

  /// The graph for most inputs, unless none can be made before some are seen.
  std::optional<Graph> generalGraph() const;

  /// Calls `make` with ever narrower specialisations, until the graph that it gives takes `inputs`.
  void specialise(TensorViews inputs, const Device& device,
                  const std::function<const Graph&(const importers::Specialisation&)>& make) const;

 private:
  importers::Specialisation withValues(TensorViews inputs, const Device& device) const;
  bool fitsDeclarations(TensorViews inputs) const;

  importers::OnnxModel model_;
  importers::Specialisation limits_;
  Declarations inputs_;
  std::vector<size_t> byValue_;
};

}  // namespace smalti::internal::engine
