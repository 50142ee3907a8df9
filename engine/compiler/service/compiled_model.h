#pragma once

#include "engine/compiler/paging/append_in_place.h"
#include "engine/compiler/service/compiled_graph.h"
#include "engine/compiler/service/specialiser.h"
#include "engine/runtime/code/model_code.h"

namespace smalti::internal::engine {

/// A model whose segments are traced and compiled when a run first needs them, or at once if the
/// inputs' declarations say enough.
class CompiledModel final : public ModelCode {
 public:
  /// Give it the only copy of `model`, and weights that it needs no more are freed as it packs
  /// them. Unless it `mayCompileAhead`, each bucket waits for a run that needs it.
  CompiledModel(importers::OnnxModel model, const Specialisation& limits,
                std::shared_ptr<const Device> device, Settings settings,
                const StateNames& states = {}, bool mayCompileAhead = true);
  /// The same for a graph, which it cannot specialise.
  CompiledModel(Graph graph, std::shared_ptr<const Device> device, Settings settings = {});

  const ModelOutline& outline() const override { return outline_; }
  std::shared_ptr<const Segment> segmentFor(int position, Operands& operands) const override;
  const Content& constant(SlotId slot) const override;

  /// The graph for most inputs as it is imported, if it has free dimensions.
  std::optional<Graph> symbolicGraph() const {
    return general_ && specialiser_ ? specialiser_->generalGraph() : std::nullopt;
  }

 private:
  /// The segments that start at one place in the script.
  struct Site {
    static constexpr size_t mostSegments = 16;
    struct Entry {
      /// What pinDecode pinned for it. It serves no run for which that would pin something else.
      decltype(Specialisation::shapes) pins;
      std::shared_ptr<const Segment> segment;
    };
    Experience experience;
    Recent<Entry> entries{mostSegments};
  };

  CompiledModel(std::shared_ptr<const Device> device, Settings settings);
  /// Decides how the states that grow are stored.
  void arrangeKvCaches();
  Arithmetic arithmetic() const;
  std::shared_ptr<const Segment> compile(Segment segment, GraphUse use, InPlace inPlace = {}) const;

  std::shared_ptr<CompileService> service_;
  ModelOutline outline_;
  std::optional<Specialiser> specialiser_;  ///< Dropped, with its weights, if it cannot be needed
  std::shared_ptr<const Segment> general_;  ///< For most inputs, if it could be made without any
  bool hasKvCaches_ = false;
  bool compilesAhead_ = false;

  /// Guards the rest, which only remembers what can be made again.
  mutable ForkSafeMutex mutex_;
  mutable std::map<int, Site> sites_;
  mutable std::map<SlotId, Content> constants_;
};

/// The code of one of a CompiledModel's segments, as the tools that report on it know it.
inline const CompiledGraph& compiledGraphOf(const GraphCode& code) {
  return dynamic_cast<const CompiledGraph&>(code);
}

}  // namespace smalti::internal::engine
