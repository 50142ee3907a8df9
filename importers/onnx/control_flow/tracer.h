#pragma once

#include <set>

#include "importers/script/script.h"

namespace smalti::internal::importers {

/// The parameter that marks an instruction which cuts a padded result, such as NonZero's, to size.
constexpr const char* cutsToCount = "cuts to count";
/// The slot of that size, or noSlot for any other instruction.
SlotId slotOfCount(const Instruction& instruction);
/// The symbols in a size that may be zero. Those stand for counts.
Exprs countsIn(const Expr& size);

/// Follows instructions as a run would, and builds a graph instead of computing. It goes through
/// the branches that it can decide, short loops and short sequences.
///
/// As it stands it is given every input with `set`, and what it cannot know is an error. To trace a
/// part of a run, override what it asks about the run.
class Tracer {
 public:
  /// `code` is the script's own, or an operator's subgraph over its slots.
  Tracer(const Script& script, std::span<const Instruction> code, GraphBuilder& builder,
         int start = 0)
      : script_(script), code_(code), builder_(builder), next_(start) {}
  virtual ~Tracer() = default;

  void set(SlotId slot, const Array& array) { items_[slot] = {noSlot, {array}}; }
  /// With `byValue`, the builder will need its elements.
  Array arrayOf(SlotId slot, bool byValue = false);

  /// Does the next instruction. False at the end, or if that one is for the host.
  bool step();
  /// Throws unless it was the end.
  void checkEnded() const;

 protected:
  /// What a slot holds: what `source` held before the trace, arrays of the graph, or nothing.
  struct Item {
    SlotId source = noSlot;
    Arrays arrays;
    bool isSequence = false;
  };

  /// What `source` held before the trace, now that it is read from `slot`.
  virtual Array operand(SlotId source, SlotId slot, bool byValue);
  /// Whether to go on to a Compute that needs the elements in `slot`.
  virtual bool isKnown(SlotId) { return true; }
  /// Nothing leaves the branch to the host.
  virtual std::optional<bool> decide(const Array& condition);

  Item itemOf(SlotId slot);
  /// The elements of an integer or Bool array, if they follow from the symbols.
  std::optional<Exprs> elementsOf(const Array& array);

  const Script& script_;
  std::span<const Instruction> code_;
  GraphBuilder& builder_;
  int next_;
  std::map<SlotId, Item> items_;  ///< Of the slots that the trace has written
  std::set<SlotId> touched_;      ///< Those whose old contents it has used

 private:
  Array constantOf(SlotId slot);
  std::optional<int64_t> integerIn(SlotId slot);
  // These return false for an instruction that is for the host.
  bool follow(const Instruction& instruction);
  bool compute(const Instruction& instruction);
  bool test(const Instruction& instruction);
  bool followSequence(const Instruction& instruction);
  bool setSequence(SlotId slot, const Arrays& arrays);
  bool splitUp(const Instruction& instruction, const std::vector<SlotId>& inputs);

  std::map<SlotId, Array> constants_;
  int64_t unrolled_ = 0;
};

}  // namespace smalti::internal::importers
