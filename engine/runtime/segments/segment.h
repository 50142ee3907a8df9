#pragma once

// A segment is a stretch of a script compiled as one graph, for the slots' contents that fit a
// pattern. Every number in the pattern is a constant or a symbol:
//
//   slot 4   float32[1,192,size0]       an input of the graph
//   slot 9   int64[2] = {192, size1}    read by the host, and built into the graph's shapes
//
// Which are symbols comes from experience. A number is one if the tensor's maker said that it may
// vary, or if it has been seen to; and two numbers share a symbol while they have always been
// equal.

#include "engine/compiler/service/compiled_graph.h"
#include "engine/runtime/host_ops/workspace.h"

namespace smalti::internal::engine {

/// What a segment assumes about one slot.
struct Assumption {
  SlotId slot;
  ElementType type;
  int rank;
  bool byValue;
  /// The sizes and then, if it is read by value, the elements: constants, and symbols with a sign.
  Exprs pattern;
  /// Those numbers in the run that made the segment.
  Integers example;
};

/// A tensor that a segment leaves behind: an output of the graph, a constant, or else integers that
/// follow from the symbols.
struct Leftover {
  int output = -1;
  std::optional<Tensor> constant;
  Exprs elements;
  ElementType type;
  Shape shape;
  Provenance provenance;
};

/// A slot's new content: another's old one, a tensor, a sequence of them, or nothing.
struct Result {
  SlotId slot;
  SlotId source = noSlot;
  bool isSequence = false;
  std::vector<Leftover> pieces;
};

struct Segment {
  std::vector<Assumption> operands;
  /// For each input of the graph, its slot; or noSlot for an empty one that only binds a symbol.
  std::vector<SlotId> inputs;
  std::vector<Result> results;
  /// The slots whose old contents it may leave unwanted.
  std::vector<SlotId> consumed;
  /// The instruction that follows.
  int next = 0;
  /// Null if the host can work out every result.
  std::shared_ptr<const CompiledGraph> graph;
  /// As it was traced. Its large constants are the model's own.
  Graph source;

  /// Whether the numbers of each operand, which `numbersOf` gives or else returns null, fit the
  /// pattern and the requirements. If so `symbols` has their values.
  bool admits(const std::function<const Integers*(const Assumption&)>& numbersOf,
              SymbolValues& symbols) const;
  /// Whether it can do the run that `other` was made for.
  bool supersedes(const Segment& other) const;
};

/// A datum as Assumption::example spells it.
void spell(const Datum& datum, bool byValue, const Workspace& workspace, Integers& numbers);

/// The numbers met at one place in a script by the runs that needed a new segment there.
class Experience {
 public:
  /// Each is tried if the last gave no graph that fits the run. With Exact, the importer assumes
  /// nothing.
  enum class Generality : uint8_t { Widest, OnesAndRealsFixed, Exact };

  void beginRun() { ++run_; }
  void beginAttempt(Generality generality);

  Assumption describe(SlotId slot, const Datum& datum, bool byValue, const Workspace& workspace);
  /// Of the symbols that `describe` has made in this attempt.
  const SymbolValues& symbols() const { return values_; }

 private:
  struct Record {
    int64_t latest = 0;
    uint64_t history = 0;  ///< A hash of every value
    int run = 0;
    bool changed = false;
  };

  int run_ = 0;
  Generality generality_ = Generality::Widest;
  std::map<std::array<int, 3>, Record> records_;  ///< By slot, rank and position
  std::map<std::pair<uint64_t, int64_t>, Expr> symbols_;
  SymbolValues values_;
};

}  // namespace smalti::internal::engine
