#pragma once

#include "engine/runtime/runner/dispatcher.h"
#include "engine/runtime/state/state_keeper.h"

namespace smalti::internal::engine {

/// What stands among a run's inputs for a sequence or an empty optional, and among its outputs for
/// anything but a tensor of numbers.
extern const TensorView absentInput, absentOutput;

/// What some runs need beside their tensors.
struct RunExtras {
  /// The inputs that are sequences or optionals, in order.
  Contents others;
  /// Gives the outputs, in place of the run's own, once their shapes are known.
  std::function<TensorViews(const Shapes& shapes)> makeOutputs;
  /// Takes the output at `position` if it is not a tensor of numbers.
  std::function<void(size_t position, const Content& content)> receive;
  Observer observe;
};

/// Runs a model, for one thread at a time. Every run goes the same way: it follows the script, and
/// queues a segment's kernels for each stretch of Computes, until the outputs' shapes are known.
/// Then the last segment writes the outputs, or they are copied from their slots. The host waits
/// for the device only to read a value that decides what comes next.
///
/// Inputs and outputs are in the order of the model's ports, without the states. Kernels use them
/// in place if they can, and else a copy: so an output may lie over an input.
class Runner {
 public:
  explicit Runner(std::shared_ptr<const ModelCode> model) : model_(std::move(model)) {}
  ~Runner();

  /// At sizes that it has met lately, this allocates nothing.
  void run(TensorViews inputs, TensorViews outputs, const RunExtras& extras = {});
  /// Starts a run whose transfers overlap other submitted runs' kernels, and gives its ticket.
  uint64_t submit(TensorViews inputs, TensorViews outputs, const RunExtras& extras = {});
  /// Starts a run on tensors in device or pinned memory. `finish` reports any fault in their data.
  void enqueue(TensorViews inputs, TensorViews outputs, ForeignStream stream,
               const RunExtras& extras = {});
  void wait(uint64_t ticket) { flights_.wait(ticket); }
  void finish() { flights_.finish(); }

  // These three leave the states as they were.

  /// Goes as far as the last segment, and shows that to the observer without tensors.
  Shapes outputShapes(TensorViews inputs, const RunExtras& extras = {});
  void rehearse(TensorViews inputs, TensorViews outputs, const RunExtras& extras);
  /// The device's seconds for `runs` runs back to back, on tensors in its memory.
  double time(TensorViews inputs, TensorViews outputs, int runs, const RunExtras& extras = {});

  /// Waits for every run.
  StateKeeper& states();
  /// Throws if a run that has been waited for spoilt the states.
  void checkStates() {
    if (const Spoilage* spoilage = states_.spoilage()) spoilage->check();
  }
  /// Waits for every run, and frees all that a later one can make again.
  void release();
  /// For the strings of the next run's inputs, and for RunExtras::receive.
  Workspace& workspace() { return workspace_; }

 private:
  /// Does `work` as one run, and tidies up however it ends.
  template <class Work>
  void carryOut(Flights::Manner manner, const Work& work);
  /// The first half of a run. It sets `shapes_`, and `last_` if one segment gives all the outputs.
  void follow(TensorViews inputs, const RunExtras& extras);
  /// The second half. Unless it `launches`, it only gets the last segment ready.
  void deliver(TensorViews outputs, const RunExtras& extras, bool launches = true);
  /// Both halves.
  void start(TensorViews inputs, TensorViews outputs, const RunExtras& extras) {
    follow(inputs, extras);
    deliver(outputs, extras);
  }
  /// Both halves and the wait. Throws if the run meets bad data.
  void runToEnd(TensorViews inputs, TensorViews outputs, const RunExtras& extras);
  /// Makes the run's results the states. Unless it `hasEnded`, its kernels may still be running.
  void renewStates(bool hasEnded);

  /// Does the instruction at `position`, which is no Compute, and gives the position of the next.
  int runOnHost(int position);
  void findOutputShapes();
  void arrangeOutputs(TensorViews outputs);
  void checkNotPageable(TensorViews inputs, TensorViews outputs) const;

  std::shared_ptr<const ModelCode> model_;
  const ModelOutline& outline_ = model_->outline();
  const Script& script_ = *outline_.script;
  // The caller's ports.
  const Declarations inputPorts_ =
      withoutStates(outline_.inputs, outline_.states, &StateBinding::input);
  const Declarations outputPorts_ =
      withoutStates(outline_.outputs, outline_.states, &StateBinding::output);
  const std::vector<SlotId> outputSlots_ =
      script_.outputs.empty()
          ? script_.outputs
          : withoutStates(script_.outputs, outline_.states, &StateBinding::output);

  StateKeeper states_{outline_};
  Flights flights_{*outline_.device, states_.spoilage()};
  Workspace workspace_{flights_, script_.strings, outline_.mostRunBytes};
  Slots slots_{*model_, flights_, workspace_};
  Dispatcher dispatcher_{*model_, flights_, workspace_, slots_};

  // Of the current run. The lists are kept, so that it allocates nothing.
  TensorViews inputs_;
  TensorViews outputs_;
  const Shapes* shapes_ = nullptr;
  Dispatcher::Match last_;
  std::vector<TensorView> arrangedInputs_;
  std::vector<TensorView> arrangedOutputs_;
  Shapes slotShapes_;
};

}  // namespace smalti::internal::engine
