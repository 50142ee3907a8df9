#pragma once

#include "engine/runtime/code/model_code.h"

namespace smalti::internal::engine {

/// One session's states, in the device's memory. A run is `addInputs`, `addOutputs`, the run
/// itself, the placer if it needs that, and `advance`; until those last two the states are as they
/// were.
///
/// A state that the run appends to has room to spare after it, which doubles when it is used up.
/// One that it renews whole has two buffers, which change places.
class StateKeeper {
 public:
  explicit StateKeeper(const ModelOutline& model);

  /// For the runs on these states; null if there are none.
  Spoilage* spoilage() { return held_.empty() ? nullptr : &spoilage_; }

  // No run may be under way during these four. `which` is a position in the model's bindings.

  void reset();
  /// In host memory, as the model declares it.
  Tensor read(size_t which) const;
  void write(size_t which, const TensorView& value);
  /// Frees the memory that holds no state.
  void release();

  /// Makes the caller's inputs the model's, by putting the states among them.
  void addInputs(std::vector<TensorView>& inputs);
  /// The same for outputs that will have these `shapes`. `writer` is the graph that gives them all,
  /// if one does. A state may move, once `queue` has finished with it, which changes `inputs`.
  void addOutputs(const Shapes& shapes, const GraphCode* writer, Queue& queue,
                  std::vector<TensorView>& inputs, std::vector<TensorView>& outputs);
  /// Whether GraphTraits::placer has work to do, as far as the host can tell.
  bool needsPlacer(bool runHasEnded) const;
  TensorViews placerInputs() const { return placerInputs_; }
  std::span<std::byte* const> placerOutputs() const { return placerOutputs_; }
  /// A state whose next value has lost its whole batch stays as it is. That is how Optimum's merged
  /// decoders say that the encoder's keys and values have not changed.
  void advance();

 private:
  struct Room {
    Memory memory;
    int64_t bytes = 0;
  };
  struct Held {
    bool started = false;  ///< Otherwise it is zeros, of whatever shape the next run needs
    bool mended = false;   ///< Written since the states were spoilt
    std::vector<int64_t> shape;
    Room current;
    Room spare;
    // What the latest run makes of it.
    std::vector<int64_t> nextShape;
    Renewal renewal = Renewal::Whole;
  };
  /// An output that follows the model's.
  struct Extra {
    Room room;
    std::vector<int64_t> shape;
  };

  std::vector<int64_t> firstShape(size_t which, TensorViews ordinaryInputs) const;
  std::optional<int64_t> sizeNamed(const Expr& name, TensorViews ordinaryInputs) const;
  bool isLeftOut(size_t which) const;
  void forgetSpoilage();
  std::byte* reserve(Room& room, int64_t bytes, int64_t kept = 0,
                     MemoryKind kind = MemoryKind::Device) const;
  /// The same for a run, with room to spare. It waits for `queue` before it frees anything.
  std::byte* grow(Room& room, Queue& queue, int64_t needed, int64_t least = 0, int64_t kept = 0,
                  MemoryKind kind = MemoryKind::Device) const;
  void addPlacerPorts(const Shapes& shapes, const Graph& graph, Queue& queue,
                      std::vector<TensorView>& outputs);
  TensorView viewOf(ElementType type, std::span<const int64_t> shape, std::byte* data) const;

  const ModelOutline& model_;
  const Device& device_;
  const StateBindings& bindings_;
  Declarations ordinary_;
  std::vector<size_t> byOutput_;  ///< Positions in `bindings_`, in the order of their outputs
  std::vector<Held> held_;
  std::vector<Extra> gaps_;  ///< In pinned memory
  std::vector<Extra> handed_;
  // Of the latest run.
  std::vector<TensorView> gapViews_;
  std::vector<TensorView> placerInputs_;
  std::vector<std::byte*> placerOutputs_;
  Spoilage spoilage_;
};

}  // namespace smalti::internal::engine
