#pragma once

#include <deque>

#include "engine/compiler/service/compiled_graph.h"
#include "engine/compiler/tuning/workbench.h"
#include "engine/runtime/executor/lane.h"
#include "engine/runtime/executor/make_launch.h"
#include "engine/runtime/executor/spoilage.h"

namespace smalti::internal::engine {

/// Runs a compiled graph, for one thread at a time. It owns a queue, an arena, and a recording for
/// each set of sizes that it met lately; a run at such sizes allocates nothing. A graph that
/// lengthens has one recording for many sizes, whose kernels' arguments are updated.
///
/// Inputs and outputs are in the order of the graph's ports. Kernels use them in place if they can,
/// and else a copy: so an output may lie over an input, which makes that input a state.
class Executor {
 public:
  /// Give it `spoilage`, which outlives it, if each run starts from the states that the last left.
  explicit Executor(std::shared_ptr<const CompiledGraph> graph, Spoilage* spoilage = nullptr);
  ~Executor();

  const CompiledGraph& graph() const { return *graph_; }

  /// Whether it has lately met inputs of these shapes, or shorter ones if the graph lengthens.
  /// Allocates nothing.
  bool knows(TensorViews inputs);

  /// Both check the inputs' types and shapes, and compile what those need.
  const Shapes& outputShapes(TensorViews inputs);
  std::shared_ptr<const Schedule> scheduleFor(TensorViews inputs);

  void run(TensorViews inputs, TensorViews outputs);
  /// Starts a run on tensors in device or pinned memory. `finish` reports any fault in their data.
  void enqueue(TensorViews inputs, TensorViews outputs, ForeignStream stream);
  /// Starts a run whose transfers overlap other submitted runs' kernels. Tickets are positive and
  /// increase. With too many runs under way, this first completes the oldest.
  void submit(TensorViews inputs, TensorViews outputs, uint64_t ticket);
  /// Completes a submitted run, if it is this executor's, and reports any fault in its data.
  void wait(uint64_t ticket);
  /// Completes every run. `finish` then reports the first fault that has not been reported.
  void drain();
  void finish();

  /// The device's seconds for `runs` runs back to back, on tensors in its memory.
  double time(TensorViews inputs, TensorViews outputs, int runs);
  /// The seconds of each step of the plan, run alone.
  std::vector<double> timeSteps(TensorViews inputs, TensorViews outputs);

 private:
  struct Sizes {
    Shapes inputShapes;
    Shapes outputShapes;
    SymbolValues symbols;
  };
  /// What is kept for one set of sizes.
  struct Prepared : Sizes {
    /// If the graph lengthens, it is for larger sizes, and runs at other sizes share all below.
    std::shared_ptr<const Schedule> schedule;
    bool resized = false;  ///< Since the recording was bound
    std::vector<Launch> launches;
    std::unique_ptr<Recording> recording;
    /// `places_`, as the recording has them.
    std::vector<std::byte*> bound;
    Shapes lastRun;  ///< Its inputs' shapes, if the graph lengthens
  };
  /// What each of the runs that may be under way at once needs for itself.
  struct Flight {
    Lane lane;
    Memory faults;        ///< A word for each kernel, and a spare one
    uint64_t ticket = 0;  ///< Of the submitted run that it carries, if any
    /// Its place among the submitted and enqueued runs, from 1; or zero if it carries none.
    uint64_t order = 0;
  };

  Prepared* findPrepared(TensorViews inputs);
  Prepared& prepare(TensorViews inputs);
  /// Throws if the shapes are not the model's.
  Sizes sizesFor(Shapes inputShapes) const;
  void checkOutputs(const Prepared& prepared, TensorViews outputs) const;
  void checkNotPageable(TensorViews inputs, TensorViews outputs) const;
  void bind(Prepared& prepared);
  Workbench workbench(const Prepared& prepared, const Schedule& exact);
  static Schedule exactSchedule(const Prepared& prepared);
  codegen::Fault* faults() const;

  Flight& addFlight();
  Flight& idleFlight();
  /// Does all of a run but the replay and what follows it.
  Prepared& stage(Flight& flight, TensorViews inputs, TensorViews outputs);
  Prepared& start(Flight& flight, TensorViews inputs, TensorViews outputs);
  /// While a step runs, binds its recording for the likeliest next one: the inputs lengthen as they
  /// just did, and what was appended to an input is appended to again.
  void anticipate(Prepared& prepared, TensorViews inputs, TensorViews outputs);
  /// Clears the fault words of a flight that has ended, and describes the first that was set.
  std::string takeFault(Flight& flight) const;
  /// Waits for a flight's run, and keeps any fault for `wait` under its ticket.
  void land(Flight& flight);
  void report(uint64_t ticket);

  std::shared_ptr<const CompiledGraph> graph_;
  Spoilage* spoilage_;
  std::unique_ptr<Queue> queue_;
  Reserve arena_;
  std::deque<Flight> flights_;  ///< The first is for all but submitted runs
  uint64_t lastOrder_ = 0;
  std::map<uint64_t, std::string> unreported_;
  /// Where kernels find each input and output in this run, then the fault words and the arena.
  std::vector<std::byte*> places_;
  Addresses addresses_;
  Recent<Prepared> prepared_;
};

}  // namespace smalti::internal::engine
