// The planner is greedy, and visits each value once. A matmul or a routine starts a group. A
// Map or a Reduce joins the latest group that it reads, or failing that an earlier one, and else
// starts its own.
//
// Each group has a turn, and reads only from groups whose turns are earlier, so there is no cycle.
// A group that nothing reads yet may take a later turn, to wait for a new member's operands.

#include "engine/compiler/fusion/groups/group.h"
#include "engine/compiler/passes/analysis/memory_order.h"

#include <algorithm>
#include <map>
#include <set>

#include "engine/compiler/passes/analysis/queries.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

constexpr size_t mostPieces = 16;
/// Copying this many elements takes a CPU several times as long as a launch.
constexpr double fewestSplit = 32768;
/// Copying this many elements takes a GPU as long as one launch.
constexpr double elementsOfLaunch = 1 << 21;
constexpr size_t mostCandidates = 4;
/// Keeps a kernel's arguments within the 4 KB that every GPU driver accepts.
constexpr size_t mostOperands = 200;

/// The parts of a Map between the points at which its conditions on one axis change, as those of a
/// concatenation do; none if it has no such axis.
std::vector<Piece> piecesOf(const Value& value) {
  const Expr& body = std::get<Map>(value.definition).body;
  Expr cut;
  std::set<int64_t> ends;
  for (const Expr& select : collect(body, Op::Select)) {
    const Expr& condition = select.operand(0);
    if (condition.op() != Op::Less || condition.operand(0).op() != Op::Axis) continue;
    const auto end = condition.operand(1).integer();
    if (!end || (cut.defined() && cut != condition.operand(0))) continue;
    cut = condition.operand(0);
    ends.insert(*end);
  }
  if (!cut.defined() || !cut.extent().integer() || ends.size() >= mostPieces) return {};
  ends.insert(*cut.extent().integer());

  std::vector<Piece> pieces;
  int64_t start = 0;
  for (const int64_t end : ends) {
    Piece piece{axesOf(value.shape)};
    piece.axes[cut.id()] = axis(cut.id(), end - start);
    piece.position = asIndices(piece.axes);
    piece.position[cut.id()] = piece.position[cut.id()] + start;
    piece.body = substitute(body, {cut}, {piece.position[cut.id()]});
    pieces.push_back(std::move(piece));
    start = end;
  }
  return pieces;
}

class Planner {
 public:
  Planner(const Graph& graph, bool cheapLaunches, Refusals& refusals)
      : graph_(graph),
        cheapLaunches_(cheapLaunches),
        readers_(readersOf(graph)),
        refusals_(refusals),
        writers_(graph.values.size()),
        lastReduction_(graph.values.size(), -1) {}

  std::vector<Group> run() {
    for (ValueId id = 0; id < graph_.values.size(); ++id) {
      const Value& value = graph_[id];
      if (is<Input>(value) || is<Constant>(value)) continue;
      const std::vector<ValueId> operands = operandsOf(value.definition);
      if (joinSibling(id, operands)) continue;
      Refusals reasons;
      if (isMatmul(value) || isOpaque(value) ||
          !(joinWhole(id, operands, reasons) || joinInPieces(id))) {
        slots_.push_back({startGroup(graph_, id), nextTurn_++});
        record(slots_.size() - 1, id, operands);
        refusals_.insert(refusals_.end(), reasons.begin(), reasons.end());
      }
    }
    std::sort(slots_.begin(), slots_.end(),
              [](const Slot& a, const Slot& b) { return a.turn < b.turn; });
    std::vector<Group> groups;
    for (Slot& slot : slots_) groups.push_back(std::move(slot.group));
    return groups;
  }

 private:
  struct Slot {
    Group group;
    int turn;
    size_t operands = 0;
    bool read = false;  ///< By another group
  };

  /// The outputs of one call of a user's operator are one kernel.
  bool joinSibling(ValueId id, const std::vector<ValueId>& operands) {
    const auto* call = std::get_if<RoutineCall>(&graph_[id].definition);
    if (call == nullptr || call->isBuiltIn()) return false;
    for (int slot = 0; slot < std::ssize(slots_); ++slot) {
      std::vector<Member>& members = slots_[slot].group.members;
      const auto* first = std::get_if<RoutineCall>(&graph_[members[0].value].definition);
      if (!first || first->callee != call->callee || first->operands != call->operands) continue;
      members.push_back(startGroup(graph_, id).members[0]);
      record(slot, id, operands);
      return true;
    }
    return false;
  }

  bool joinWhole(ValueId id, const std::vector<ValueId>& operands, Refusals& reasons) {
    for (const int slot : candidatesFor(id, operands)) {
      const Wait wait = waitFor(slot, operands);
      Joined joined = wait == Wait::Never ? Obstacle{"it reads a value that is ready only later"}
                      : !hasRoom(slot, operands) ? Obstacle{"the kernel has too many operands"}
                                                 : join(graph_, readers_, slots_[slot].group, id);
      if (const auto* group = std::get_if<Group>(&joined);
          group && cheapLaunches_ && scatters(*group))
        joined =
            Obstacle{"no two of the matmul's neighbouring results would be stored side by side"};
      if (const auto* obstacle = std::get_if<Obstacle>(&joined)) {
        reasons.push_back(fmt::format("{} does not share a stage with {}: {}", labelOf(graph_, id),
                                      labelOf(graph_, slots_[slot].group.members[0].value),
                                      obstacle->reason));
        continue;
      }
      slots_[slot].group = std::get<Group>(std::move(joined));
      if (wait == Wait::LaterTurn) slots_[slot].turn = nextTurn_++;
      record(slot, id, operands);
      return true;
    }
    return false;
  }

  /// Whether a matmul would store its last member one element at a time. A CPU transposes faster.
  bool scatters(const Group& group) const {
    const Member& member = group.members.back();
    const Exprs axes = varying(group.axes);
    if (!isMatmul(graph_[group.members[0].value]) || axes.empty()) return false;
    const Expr offset = offsetOf(graph_[member.value], member.position);
    const auto* contract = std::get_if<Contract>(&graph_[group.members[0].value].definition);
    const Exprs zeros(axes.size(), 0);
    return std::ranges::none_of(axes, [&](const Expr& position) {
      const Expr step = substitute(substitute(offset, {position}, {1}), axes, zeros) -
                        substitute(offset, axes, zeros);
      // A short stride along the vectors keeps to a few cache lines.
      const int64_t near = contract && containsAny(position, contract->n) ? 4 : 1;
      return step != 0 && isTrue(step <= near) && isTrue(step >= -near);
    });
  }

  /// Has each part of a concatenation stored by the kernel that computes it. A part that cannot be
  /// gets a kernel of its own where that costs less than a masked copy of all; otherwise one kernel
  /// does them all.
  bool joinInPieces(ValueId id) {
    if (!is<Map>(graph_[id])) return false;
    double spared = 0;  // The elements that need no copy
    std::map<int, Group> grown;
    std::vector<std::pair<int, std::vector<ValueId>>> slotsAndOperands;
    int nextSlot = std::ssize(slots_);
    for (const Piece& piece : piecesOf(graph_[id])) {
      const std::vector<ValueId> operands = operandsOf(Map{piece.body});
      const std::vector<int> candidates = candidatesFor(id, operands);
      int slot = candidates.empty() ? -1 : candidates[0];
      Joined joined = Obstacle{};
      if (slot >= 0 && waitFor(slot, operands) == Wait::None && hasRoom(slot, operands)) {
        const Group& group = grown.contains(slot) ? grown[slot] : slots_[slot].group;
        joined = join(graph_, readers_, group, id, piece);
      }
      if (std::holds_alternative<Obstacle>(joined)) {
        slot = nextSlot++;
        joined = Group{.axes = varying(piece.axes),
                       .members = {{id, piece.position, piece.body, false, true}}};
      } else {
        spared += typicalCount(piece.axes);
      }
      grown[slot] = std::get<Group>(std::move(joined));
      slotsAndOperands.emplace_back(slot, operands);
    }
    const int64_t launches = nextSlot - std::ssize(slots_);
    const bool splits = cheapLaunches_ ? typicalSize(elementsOf(graph_[id])) >= fewestSplit
                                       : spared >= launches * elementsOfLaunch;
    if (launches > 0 && !splits) return false;
    while (slots_.size() < nextSlot) slots_.push_back({{}, nextTurn_++});
    for (auto& [slot, group] : grown) slots_[slot].group = std::move(group);
    for (const auto& [slot, operands] : slotsAndOperands) record(slot, id, operands);
    return !grown.empty();
  }

  /// The groups that compute the operands, or reduce them as a Reduce does, latest first.
  std::vector<int> candidatesFor(ValueId id, const std::vector<ValueId>& operands) const {
    std::vector<int> slots;
    for (const ValueId operand : operands) {
      if (writers_[operand].size() == 1) slots.push_back(writers_[operand][0]);
      if (is<Reduce>(graph_[id]) && lastReduction_[operand] >= 0) {
        slots.push_back(lastReduction_[operand]);
      }
    }
    std::sort(slots.begin(), slots.end(),
              [&](int a, int b) { return slots_[a].turn > slots_[b].turn; });
    slots.erase(std::unique(slots.begin(), slots.end()), slots.end());
    slots.resize(std::min(slots.size(), mostCandidates));
    return slots;
  }

  bool hasRoom(int slot, const std::vector<ValueId>& operands) const {
    return slots_[slot].operands + operands.size() <= mostOperands;
  }

  enum class Wait : uint8_t { None, LaterTurn, Never };

  /// What it takes for `operands` to be ready in a group.
  Wait waitFor(int slot, const std::vector<ValueId>& operands) const {
    Wait wait = Wait::None;
    for (const ValueId operand : operands) {
      if (slots_[slot].group.find(operand)) continue;
      for (const int writer : writers_[operand]) {
        if (slots_[writer].turn < slots_[slot].turn) continue;
        if (writer == slot || slots_[slot].read) return Wait::Never;
        wait = Wait::LaterTurn;
      }
    }
    return wait;
  }

  void record(int slot, ValueId id, const std::vector<ValueId>& operands) {
    writers_[id].push_back(slot);
    slots_[slot].operands += operands.size();
    for (const ValueId operand : operands) {
      for (const int writer : writers_[operand]) slots_[writer].read |= writer != slot;
      if (is<Reduce>(graph_[id])) lastReduction_[operand] = slot;
    }
  }

  const Graph& graph_;
  const bool cheapLaunches_;
  const Readers readers_;
  Refusals& refusals_;
  std::vector<Slot> slots_;
  int nextTurn_ = 0;
  std::vector<std::vector<int>> writers_;  ///< By value
  std::vector<int> lastReduction_;         ///< By the value that it reads
};

}  // namespace

std::vector<Group> planGroups(const Graph& graph, bool cheapLaunches, Refusals& refusals) {
  return Planner(graph, cheapLaunches, refusals).run();
}

}  // namespace smalti::internal::engine
