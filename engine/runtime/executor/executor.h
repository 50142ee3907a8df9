#pragma once

#include "engine/runtime/executor/flights.h"
#include "engine/runtime/executor/launches.h"
#include "engine/support/recent.h"

namespace smalti::internal::engine {

/// Launches one graph for one session. It has a recording for each set of sizes that it met lately,
/// and a launch at such sizes allocates nothing. A graph that lengthens has one recording for many
/// sizes, whose kernels' arguments are updated.
///
/// To launch: select the sizes, fill in the places, `stage`, and `replay`.
class Executor {
 public:
  static constexpr size_t mostPrepared = 64;

  /// The session's graphs run one after another, so they share `arena`. It and `flights` outlive
  /// this, which must outlive the runs that it has launched.
  Executor(std::shared_ptr<const GraphCode> code, Flights& flights, Reserve& arena,
           bool stepByStep);

  const GraphCode& code() const { return *code_; }

  /// Selects the sizes of these inputs if it has met them lately, and their types are right.
  bool recall(TensorViews inputs);
  /// Selects them in any case, and asks for the code that they need. Throws if the shapes are
  /// wrong.
  void select(TensorViews inputs);

  // The rest are for the selected sizes.

  const SymbolValues& symbols() const { return selected_->symbols; }
  const Shapes& outputShapes() const { return selected_->outputShapes; }
  int64_t arenaBytes() const { return selected_->schedule->plan.arenaBytes; }
  const Bucket& bucket() const { return *selected_->schedule->bucket; }
  Plan plan() const;

  /// Where kernels are to find each port.
  std::span<std::byte*> inputPlaces() { return std::span(places_).first(graph_.inputs.size()); }
  std::span<std::byte*> outputPlaces() {
    return std::span(places_).subspan(graph_.inputs.size(), graph_.outputs.size());
  }

  /// Gets a recording ready for the current run, and has it tuned first if it wants that.
  void stage();
  void replay() { selected_->recording->replay(); }
  /// While a decode step runs, binds its recording for the likeliest next one: the inputs lengthen
  /// as they just did, and what was appended to an input is appended to again.
  void anticipate(TensorViews inputs, TensorViews outputs);
  /// After `stage`: the seconds of each step of the plan, run alone.
  std::vector<double> timeSteps();

 private:
  struct Sizes {
    Shapes inputShapes;
    Shapes outputShapes;
    SymbolValues symbols;
  };
  /// What is kept for one set of sizes.
  struct Prepared : Sizes {
    /// It may be for larger sizes, and runs at other sizes then share all below.
    std::shared_ptr<const Schedule> schedule;
    const FaultWords* faults = nullptr;
    bool resized = false;  ///< Since the recording was bound
    std::vector<Launch> launches;
    std::unique_ptr<Recording> recording;
    /// `places_`, as the recording has them.
    std::vector<std::byte*> bound;
    Shapes lastRun;  ///< Its inputs' shapes, if the graph lengthens
  };

  /// Throws if the shapes are not the graph's.
  Sizes sizesFor(Shapes inputShapes) const;
  /// Whether the schedule serves inputs that have gone on lengthening, and the model takes them.
  bool hasRoomFor(const Shapes& longer) const;
  void bind();
  Workbench workbench();

  std::shared_ptr<const GraphCode> code_;
  const Graph& graph_;
  Flights& flights_;
  Reserve& arena_;
  bool stepByStep_;
  std::map<const Fusion*, FaultWords> faults_;
  /// Where kernels find each input and output in this run, then the fault words and the arena.
  std::vector<std::byte*> places_;
  Addresses addresses_;
  Recent<Prepared> prepared_{mostPrepared};
  Prepared* selected_ = nullptr;
};

}  // namespace smalti::internal::engine
