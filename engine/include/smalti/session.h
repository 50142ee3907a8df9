#pragma once

#include <memory>
#include <vector>

#include "smalti/model.h"
#include "smalti/tensor.h"
#include "smalti/value.h"

namespace smalti {

/// Names a submitted run.
enum class Ticket : uint64_t {};

/// Runs a model, for one thread at a time. It owns the working memory, and shares the model's code
/// and weights. Inputs and outputs are in the order of the model's ports.
class SMALTI_API Session {
 public:
  explicit Session(const Model& model);
  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  /// Waits for every run.
  ~Session();

  /// Runs the model and returns new host tensors.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs);

  /// The same for any model, and the only way to run one whose ports are not all tensors.
  std::vector<Value> runValues(const std::vector<Value>& inputs);

  /// The shapes of the outputs that `inputs` give. Compiles whatever running them will need; and
  /// runs a model whose shapes or control flow depend on data.
  std::vector<Shape> outputShapes(const std::vector<Tensor>& inputs);

  /// Runs the model into the caller's tensors. At shapes that it has met lately, this allocates
  /// nothing. An output may be one of the inputs.
  void run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs);

  /// Starts a run, whose transfers overlap the kernels of the runs submitted around it. They run in
  /// order, and up to three are under way: a fourth call first completes the oldest. Leave the
  /// tensors alive and untouched until the run has been waited for.
  Ticket submit(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs);

  /// Returns when that run's outputs are written, and throws if its data was bad.
  void wait(Ticket ticket);

  /// Puts a run on the caller's `stream`, a CUstream or hipStream_t, and returns at once. The
  /// tensors must be on the device or pinned, and live until the run ends. On the CPU, the run has
  /// ended when this returns.
  void enqueue(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs, void* stream);

  /// Waits for every run, and throws if one's data was bad: an index out of range, say.
  void finish();

  // States: see Options::state. Each run renews them, unless it throws. These wait for every run.

  /// Makes every state zeros, as it is at first; a cache, whose length runs increase, is empty. Any
  /// other free dimension takes its size from the next run's inputs: that of the same name, or else
  /// the first of the first input.
  void resetStates();
  /// A copy in host memory. `name` is that of one of Model::states.
  Tensor readState(std::string_view name);
  void writeState(std::string_view name, const Tensor& value);

 private:
  friend detail::Access;
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace smalti
