#pragma once

#include "engine/generation/sampler.h"
#include "importers/onnx/onnx_import.h"

namespace smalti::internal::engine {

/// A decoder on a device, with its pages and its sampler. It runs the steps that it is given.
class DecoderRunner {
 public:
  /// Give it the only copy of `model`, and weights are freed as they are packed.
  DecoderRunner(importers::OnnxModel model, std::shared_ptr<const Device> device, Settings settings,
                const GeneratorOptions& limits);

  /// With the defaults settled.
  const GeneratorOptions& limits() const { return limits_; }
  int64_t vocabularySize() const { return sizes_.vocabulary; }
  const Device& device() const { return *device_; }

  /// Starts a step. At most one earlier one is still to be awaited.
  void launch(const Batch& batch);
  /// The results of the oldest step, which `batch` is. Throws if it failed.
  std::vector<Sampled> await(const Batch& batch);
  /// Frees the weights and the pages. No step may follow.
  void release() { graphs_.reset(); }

 private:
  std::shared_ptr<const Device> device_;
  GeneratorOptions limits_;
  SamplerSizes sizes_{};
  std::unique_ptr<DeviceGraphs> graphs_;
};

}  // namespace smalti::internal::engine
