#pragma once

#include "engine/compilation/compiled_graph.h"
#include "engine/execution/make_launch.h"
#include "engine/execution/workbench.h"

namespace smalti::engine {

/// A caller's dense row-major array.
struct TensorView {
  ElementType type;
  std::span<const int64_t> shape;
  std::byte* data;
  bool onDevice = false;
};

using TensorViews = std::span<const TensorView>;
using Shapes = std::vector<std::vector<int64_t>>;

/// Runs a compiled graph, for one thread at a time. It owns a queue, an arena, and a recording for
/// each set of sizes that it met lately; a run at such sizes allocates nothing.
///
/// Inputs and outputs are in the order of the graph's ports. Kernels use them in place if they can,
/// and else a copy: so an output may lie over an input, which makes that input a state.
class Executor {
 public:
  explicit Executor(std::shared_ptr<const CompiledGraph> graph);
  ~Executor();

  const CompiledGraph& graph() const { return *graph_; }

  /// Whether it has lately met inputs of these shapes. Allocates nothing.
  bool knows(TensorViews inputs) { return findPrepared(inputs) != nullptr; }

  /// Both check the inputs' types and shapes, and compile what those need.
  Shapes outputShapes(TensorViews inputs);
  std::shared_ptr<const Schedule> scheduleFor(TensorViews inputs);

  void run(TensorViews inputs, TensorViews outputs);
  /// Starts a run on tensors in the device's memory. `finish` reports any fault in their data.
  void enqueue(TensorViews inputs, TensorViews outputs, ForeignStream stream);
  void finish();

  /// The device's seconds for `runs` runs back to back, on tensors in its memory.
  double time(TensorViews inputs, TensorViews outputs, int runs);
  /// The seconds of each step of the plan, run alone.
  std::vector<double> timeSteps(TensorViews inputs, TensorViews outputs);

 private:
  /// What is kept for one set of sizes.
  struct Prepared {
    Shapes inputShapes;
    Shapes outputShapes;
    std::shared_ptr<const Schedule> schedule;
    std::vector<Launch> launches;
    std::unique_ptr<Recording> recording;
    /// The ports' addresses and the arena's, as the recording has them.
    std::vector<std::byte*> bound;
  };
  /// Memory that only grows.
  struct Reserve {
    Memory memory;
    int64_t bytes = -1;
  };
  /// For a tensor that kernels cannot use where it is.
  struct Staging {
    Reserve device;
    Reserve pinned;
  };

  Prepared* findPrepared(TensorViews inputs);
  Prepared& prepare(TensorViews inputs);
  void checkOutputs(const Prepared& prepared, TensorViews outputs) const;
  void checkResident(TensorViews inputs, TensorViews outputs) const;
  bool isResident(const TensorView& tensor) const;
  std::byte* reserve(Reserve& reserve, int64_t bytes, MemoryKind kind);
  std::byte* placeFor(size_t port, const TensorView& tensor, bool mustStage);
  void upload(size_t port, const TensorView& input);
  void bind(Prepared& prepared);
  Workbench workbench(const Prepared& prepared);
  /// Does all of a run but the replay and what follows it.
  Prepared& stage(TensorViews inputs, TensorViews outputs);
  void start(TensorViews inputs, TensorViews outputs);
  codegen::Fault* faults() const;

  std::shared_ptr<const CompiledGraph> graph_;
  std::unique_ptr<Queue> queue_;
  Reserve arena_;
  Memory faults_;                 ///< A word for each kernel, and a spare one
  std::vector<Staging> staging_;  ///< For each input, then each output
  std::vector<std::byte*>
      places_;  ///< Where kernels find each of those in this run, then the arena
  Addresses addresses_;
  Recent<Prepared> prepared_;
};

}  // namespace smalti::engine
