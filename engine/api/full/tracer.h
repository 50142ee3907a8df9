#pragma once

// Records one run of a user's function as an ops::Routine. Every rule of the public language is
// checked here, so that what a device is later given is valid.

#include <set>

#include "engine/api/common/namespaces.h"
#include "importers/onnx/operators/node.h"
#include "ops/graph/routine.h"
#include "smalti/kernel.h"

namespace smalti::tile {

/// The body of a kernel, a loop or a `when`.
struct Block {
  ops::Routine::Steps steps;
  /// Whether it is sure to run, and as often wherever it is reached.
  bool runsAtEveryPoint = false;
};

struct TileState {
  ops::Expr expr;
  /// Where it was made; nowhere for a number, whose type is still open.
  std::shared_ptr<const Block> block;
  /// The narrowest type known to hold it.
  ops::ElementType held;
  /// What arange gave, even if its length of one has made it the constant zero.
  bool isAxis = false;
};

struct ArrayState {
  ops::ElementType type;
  ops::Shape shape;
  std::shared_ptr<const Block> block;
  ops::Array input;  ///< Absent for an output
  int output = -1;
};

/// What all the runs for one node share.
struct Call {
  const importers::Node& node;
  ops::Arrays operands;
};

class Tracer {
 public:
  /// The largest number of elements in a tile.
  static constexpr int64_t largestTile = 1 << 16;

  /// Traces `define` for each combination of its choices, and adds the operator to the graph.
  static ops::Arrays import(const std::string& name, const std::function<void(Kernel&)>& define,
                            const importers::Node& node);

  /// That of the function that this thread is running.
  static Tracer& current();

  /// These check that the tile or array is still in scope.
  const TileState& open(const Tile& tile) const;
  const ArrayState& open(const Array& array) const;
  static Tile number(ops::Expr value);
  Tile wrap(ops::Expr expr, std::optional<ops::ElementType> held = {}, bool isAxis = false) const;
  Array wrap(ArrayState state) const;

  /// A tile as a Bool; and as an Index over symbols alone, which an error calls `role`.
  ops::Expr conditionOf(const Tile& tile) const;
  ops::Expr sizeOf(const Tile& tile, std::string_view role) const;
  /// Nothing, for an axis of length one.
  ops::Exprs axisOf(const Tile& tile) const;

  ops::Expr newAxis(ops::Expr extent);
  ops::Expr newTile(const ops::Exprs& over, ops::ElementType type);
  /// The tile axes that occur in `roots`, which must not make too large a tile.
  ops::Exprs axesOf(const ops::Exprs& roots) const;
  void add(ops::Routine::Step step) { blocks_.back()->steps.push_back(std::move(step)); }
  ops::Routine::Steps record(const std::function<void()>& body, bool runsAtEveryPoint = false);
  /// Whether a store at this point is proved to write all of an array of `shape`.
  bool fills(const ops::Exprs& indices, const ops::Shape& shape, const ops::Expr& mask) const;
  /// Throws unless no loop or `when` is open.
  void requireOutermost(std::string_view what) const;
  int64_t choose(const std::vector<int64_t>& options);

  Call& call;
  ops::Routine routine;
  std::vector<ops::Routine::Array> outputs;
  std::set<int> filledOutputs;
  /// A grid is never empty; where the user's would be, its tasks do nothing.
  ops::Expr hasTasks = ops::boolean(true);

 private:
  /// Which option a call of `choose` takes, and how many it has.
  struct Choice {
    size_t taken, count;
  };

  Tracer(Call& call, std::vector<Choice>& choices) : call(call), choices_(choices) {}
  void run(const std::function<void(Kernel&)>& define);
  bool isOpen(const std::shared_ptr<const Block>& block) const;

  std::vector<Choice>& choices_;
  std::vector<std::shared_ptr<Block>> blocks_;
  int nextId_ = ops::Routine::firstId;
};

/// Gives `work` the current tracer, on behalf of a public function.
template <class Work>
decltype(auto) traced(const Work& work) try {
  return work(Tracer::current());
} catch (...) {
  detail::rethrowPublicly();
}

/// The type in which two tiles meet.
ops::ElementType commonType(const TileState& left, const TileState& right);

}  // namespace smalti::tile
