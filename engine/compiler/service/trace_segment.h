#pragma once

#include "engine/runtime/code/segment.h"

namespace smalti::internal::engine {

// Which of a segment's numbers are symbols, where the model does not declare that? A number is one
// if the tensor's maker said that it may vary, or if it has been seen to; and two numbers share a
// symbol while they have always been equal.

/// How much a trace leaves open. Each is tried if the last gave no segment that admits the run.
/// With Exact, no operator has to assume anything.
enum class Generality : uint8_t { Widest, OnesAndRealsFixed, Exact };

/// The numbers met at one place in a script by the runs that needed a new segment there.
class Experience {
 public:
  void beginRun() { ++run_; }
  void beginAttempt(Generality generality);

  Assumption describe(Operands& operands, SlotId slot, bool byValue);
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

/// Traces a script from the Compute at `start`, as a run with these `operands` would go, and stops
/// where the host must read what the graph computes. `outputs` are the model's. The segment is not
/// yet compiled.
Segment traceSegment(const Script& script, const Declarations& outputs, int start,
                     Operands& operands, Experience& experience);

/// The source graph of a segment that traceSegment once gave, perhaps in another process.
Graph retraceSegment(const Script& script, const Declarations& outputs, int start,
                     const Segment& segment);

/// A slot's elements, in a tensor that outlives the run.
Tensor lastingCopyOf(Operands& operands, SlotId slot);

/// The elements of a constant slot.
Datum constantOf(const Script& script, SlotId slot);

}  // namespace smalti::internal::engine
