#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <stop_token>
#include <vector>

#include "smalti/model.h"
#include "smalti/tensor.h"
#include "smalti/value.h"

namespace smalti {

/// Names a submitted run.
enum class Ticket : uint64_t {};

/// Ways to stop one run, which then throws ErrorKind::Stopped and leaves the states as they were.
/// They are checked when it starts, between CPU kernels and on each trip of a loop; not while it
/// compiles, nor between the kernels that a GPU has already been given.
struct RunOptions {
  /// Any thread cancels the run by calling `request_stop` on this token's std::stop_source.
  std::stop_token stopToken;
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
  /// Called about every 50 ms, on the thread that started the run. It may not run a model.
  std::function<bool()> shouldStop;
};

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
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const RunOptions& options = {});

  /// The same for any model, and the only way to run one whose ports are not all tensors.
  std::vector<Value> runValues(const std::vector<Value>& inputs, const RunOptions& options = {});

  /// The shapes of the outputs that `inputs` give. Compiles whatever running them will need; and
  /// runs a model whose shapes or control flow depend on data.
  std::vector<Shape> outputShapes(const std::vector<Tensor>& inputs,
                                  const RunOptions& options = {});

  /// Runs the model into the caller's tensors. At shapes that it has met lately, this allocates
  /// nothing. An output may be one of the inputs.
  void run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
           const RunOptions& options = {});
  /// With this, `run(inputs, {})` means no outputs rather than no options.
  void run(const std::vector<Tensor>& inputs, std::initializer_list<Tensor> outputs) {
    run(inputs, std::vector<Tensor>(outputs));
  }

  /// Starts a run, whose transfers overlap the kernels of the runs submitted around it. They run in
  /// order, and up to three are under way: a fourth call first completes the oldest. Leave the
  /// tensors alive and untouched until the run has been waited for. Where the host must read a
  /// condition or a size that the run computes, this waits for that, and throws for any bad data
  /// before it.
  Ticket submit(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                const RunOptions& options = {});

  /// Returns when that run's outputs are written, and throws if its data was bad.
  void wait(Ticket ticket);

  /// Puts a run on the caller's `stream`, a CUstream or hipStream_t, and returns at once. The
  /// tensors must be on the device or pinned, and live until the run ends. On the CPU, the run has
  /// ended when this returns. It waits for `stream` only where the host must read a value, an
  /// input's or the run's own, that decides a shape or a branch.
  void enqueue(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs, void* stream,
               const RunOptions& options = {});

  /// Waits for every run, and throws if one's data was bad: an index out of range, say.
  void finish();

  // States: see Options::state. Each run renews them, unless it throws. Bad data in a
  // submitted or enqueued run spoils them: later runs fail until they are reset or all written.
  // These wait for every run.

  /// Makes every state zeros, as it is at first; a KV cache, whose length runs increase, is empty.
  /// Any other free dimension takes its size from the next run's inputs: that of the same name, or
  /// else the first of the first input.
  void resetStates();
  /// A copy in host memory. `name` is that of one of Model::states.
  Tensor readState(std::string_view name);
  void writeState(std::string_view name, const Tensor& value);

 private:
  friend detail::Access;
  struct State;

  std::unique_ptr<State> state_;
};

/// Empty while the model's device works. Otherwise it is the error after which a GPU runs nothing
/// more in this process. Any thread may ask, and it waits for no run.
SMALTI_API std::string deviceFailure(const Model& model);

}  // namespace smalti
