#pragma once

// What a Session holds.

#include "engine/api/common/bridge.h"
#include "engine/api/common/by_name.h"
#include "engine/api/common/submitter.h"
#include "engine/runtime/runner/runner.h"
#include "engine/support/stop.h"

#include "smalti/session.h"

namespace smalti {

struct __attribute__((visibility("hidden"))) Session::State final : detail::Submitter::Steps {
  /// `code` is the model's own, or has its ports.
  State(const Model& model, std::shared_ptr<const engine::ModelCode> code);

  /// Each call that uses the runner starts with this, and holds the result.
  [[nodiscard]] ops::ThreadLimit enter() {
    submitter.awaitThread();
    return ops::ThreadLimit(threads);
  }

  /// Points `inputs` at the tensors or values, and starts `extras` afresh.
  template <class Given>
  void take(const std::vector<Given>& given);
  /// The same, and points `outputs` at the caller's `tensors`.
  void take(const std::vector<Tensor>& given, const std::vector<Tensor>& tensors);
  /// A run on the caller's tensors or values, into new ones.
  template <class Item>
  std::vector<Item> runForNew(const std::vector<Item>& given, const engine::Observer& observe = {});

  /// Submits the request that `submitter.next` gave, which has its tensors.
  Ticket submit(detail::Submitter::Request& request, const RunOptions& options, Completion onDone);
  uint64_t start(const detail::Submitter::Request& request) override;
  void end(uint64_t run) override;

  detail::InOrder inputsInOrder(const NamedTensors& named);
  detail::InOrder outputsInOrder(const NamedTensors& named);

  size_t stateNamed(std::string_view name) const;
  /// Reuses the memory of an earlier result that the caller has dropped: its pages are mapped.
  Tensor newOutput(ElementType type, Shape shape);

  Model model;
  const engine::Device& device;
  const int threads;  ///< The model's limit
  /// Of random numbers, on the device. It follows the caller's inputs and outputs in every run.
  std::optional<Tensor> generator;
  // The arguments of the next run. They are kept, so that it allocates nothing.
  std::vector<engine::TensorView> inputs;
  std::vector<engine::TensorView> outputs;
  engine::RunExtras extras;
  std::vector<ops::Tensor> numberedStrings;
  std::vector<Tensor> arrangedInputs;
  std::vector<Tensor> arrangedOutputs;
  /// A loop holds one run's results while it makes the next.
  engine::Recent<std::pair<engine::Memory, int64_t>> results{2 * model.outputs().size()};
  // Last, since they wait for the runs that use the rest.
  engine::Runner runner;
  detail::Submitter submitter{*this, !device.usesHostMemory()};
};

namespace detail {

/// The calling thread's runs obey the options while the result lives.
[[nodiscard]] inline engine::StopCheck obey(const RunOptions& options) {
  return {options.stopToken, options.deadline, options.shouldStop};
}

}  // namespace detail
}  // namespace smalti
