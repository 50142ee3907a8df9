#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <stop_token>
#include <vector>

#include "smalti/model.h"
#include "smalti/named_tensors.h"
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
  /// Called about every 50 ms, on the thread that does the run. It may not run a model.
  std::function<bool()> shouldStop;
};

/// Told that a submitted run has ended. `error` is null if its outputs are written, and lasts only
/// for the call.
using Completion = std::function<void(const Error* error)>;

/// Runs a model, for one thread at a time. It owns the working memory, and shares the model's code
/// and weights. Inputs and outputs are in the order of the model's ports, or else by name.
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

  /// Starts a run and returns. Runs go in order, and up to three are under way: a fourth call first
  /// completes the oldest. Leave the tensors' elements alive and untouched until the run has ended.
  /// A failure, a stop included, is thrown either by this call, and there is then no run, or by
  /// `wait`.
  ///
  /// On the CPU, the session's own thread does the run. On a GPU, its transfers overlap the kernels
  /// of the runs around it, and this call may wait for a condition or a size that it computes.
  ///
  /// The session's thread calls `onDone` once, before `wait` returns. It gets any failure in place
  /// of `wait`, which fails only if `onDone` throws. It may destroy this session, but not use it.
  Ticket submit(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                const RunOptions& options = {}, Completion onDone = {});

  /// Returns when that run's outputs are written, and throws if it failed.
  void wait(Ticket ticket);

  /// Puts a run on the caller's `stream`, a CUstream or hipStream_t, and returns at once. The
  /// tensors must be on the device or pinned, and live until the run ends. On the CPU, the run has
  /// ended when this returns. It waits for `stream` only where the host must read a value, an
  /// input's or the run's own, that decides a shape or a branch.
  void enqueue(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs, void* stream,
               const RunOptions& options = {});

  /// Waits for every run, and throws if one failed: on an index out of range, say.
  void finish();

  // The same calls by name. Each of the model's ports must be named once. They are templates only
  // so that an empty `{}` means the calls above.

  template <class = void>
  NamedTensors run(const NamedTensors& inputs, const RunOptions& options = {}) {
    return runByName(inputs, options);
  }
  template <class = void>
  std::vector<Shape> outputShapes(const NamedTensors& inputs, const RunOptions& options = {}) {
    return outputShapesByName(inputs, options);
  }
  template <class = void>
  void run(const NamedTensors& inputs, const NamedTensors& outputs,
           const RunOptions& options = {}) {
    runByName(inputs, outputs, options);
  }
  template <class = void>
  void run(const NamedTensors& inputs, std::initializer_list<NamedTensor> outputs) {
    runByName(inputs, outputs, {});
  }
  template <class = void>
  Ticket submit(const NamedTensors& inputs, const NamedTensors& outputs,
                const RunOptions& options = {}, Completion onDone = {}) {
    return submitByName(inputs, outputs, options, std::move(onDone));
  }
  template <class = void>
  void enqueue(const NamedTensors& inputs, const NamedTensors& outputs, void* stream,
               const RunOptions& options = {}) {
    enqueueByName(inputs, outputs, stream, options);
  }

  /// Waits for every run, and frees what the session keeps only to make the next one fast, and the
  /// scratch memory of the process's idle threads. The states stay, and so does the model's code.
  void releaseMemory();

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

  NamedTensors runByName(const NamedTensors& inputs, const RunOptions& options);
  std::vector<Shape> outputShapesByName(const NamedTensors& inputs, const RunOptions& options);
  void runByName(const NamedTensors& inputs, const NamedTensors& outputs,
                 const RunOptions& options);
  Ticket submitByName(const NamedTensors& inputs, const NamedTensors& outputs,
                      const RunOptions& options, Completion onDone);
  void enqueueByName(const NamedTensors& inputs, const NamedTensors& outputs, void* stream,
                     const RunOptions& options);

  std::unique_ptr<State> state_;
};

/// Empty while the model's device works. Otherwise it is the error after which a GPU runs nothing
/// more in this process. Any thread may ask, and it waits for no run.
SMALTI_API std::string deviceFailure(const Model& model);

}  // namespace smalti
