#include <algorithm>

#include "engine/runtime/runner/runner.h"

namespace smalti::internal::engine {
namespace {

/// Whether any path from `start` reads a slot before it writes it.
bool isLive(const Script& script, SlotId slot, int start) {
  RecycledList<bool> seen(script.instructions.size());
  for (RecycledList<int> open{start}; !open.empty();) {
    const int position = open.back();
    open.pop_back();
    if (position == std::ssize(seen)) {
      if (std::ranges::count(script.outputs, slot) > 0) return true;
      continue;
    }
    const Instruction& it = script.instructions[position];
    if (std::ranges::count(it.inputs, slot) > 0) return true;
    if (seen[position] || std::ranges::count(it.outputs, slot) > 0) continue;
    seen[position] = true;
    if (it.opcode != Opcode::Jump && it.opcode != Opcode::Repeat) open.push_back(position + 1);
    if (it.opcode >= Opcode::Jump && it.opcode <= Opcode::Repeat) open.push_back(it.target);
  }
  return false;
}

}  // namespace

int Runner::runOnHost(int position) {
  const Instruction& instruction = script_.instructions[position];
  const std::vector<SlotId>& inputs = instruction.inputs;
  const auto integer = [&](int input) { return slots_.integerOf(inputs[input]); };
  const auto isLastUse = [&](SlotId slot) {
    if (slot == noSlot || script_.isConstant(slot) || std::ranges::count(inputs, slot) > 1)
      return false;
    if (script_.slots[slot].last == position || std::ranges::count(instruction.outputs, slot) > 0)
      return true;
    // To copy a sequence that a loop carries would take each trip longer than the one before.
    return std::holds_alternative<Sequence>(slots_.read(slot)) &&
           !isLive(script_, slot, position + 1);
  };
  switch (instruction.opcode) {
    case Opcode::Jump: return instruction.target;
    case Opcode::Branch: return integer(0) != 0 ? position + 1 : instruction.target;
    case Opcode::Test: {
      const bool goesOn = (inputs[1] == noSlot || integer(0) < integer(1)) &&
                          (inputs[2] == noSlot || integer(2) != 0);
      return goesOn ? position + 1 : instruction.target;
    }
    case Opcode::Repeat:
      slots_.write(inputs[0], scalarOf(ElementType::Int64, integer(0) + 1));
      return instruction.target;
    case Opcode::SequenceAt: {
      const Content& whole = slots_.read(inputs[0]);
      const auto* sequence = std::get_if<Sequence>(&whole);
      if (sequence == nullptr && instruction.integer("broadcast") == 0)
        invalidInput("the first input is not a sequence");
      const int64_t size = sequence != nullptr ? std::ssize(*sequence) : 0;
      slots_.write(
          instruction.outputs[0],
          sequence != nullptr ? (*sequence)[importers::placeOf(integer(1), size, size)] : whole);
      return position + 1;
    }
    default: break;
  }
  Contents contents;
  for (const SlotId slot : inputs)
    contents.push_back(isLastUse(slot) ? slots_.take(slot) : Content(slots_.read(slot)));
  if (instruction.opcode != Opcode::Move) {
    contents.resize(std::max<size_t>(contents.size(), 3));
    contents = outline_.hostSteps[position](contents, workspace_);
  }
  if (instruction.opcode >= Opcode::StringConcat) {  // These steps allocate for themselves
    for (Content& content : contents) {
      SlotTensor& made = std::get<Datum>(content).tensor;
      made = workspace_.adopt(made);
    }
  }
  for (size_t k = 0; k < instruction.outputs.size(); ++k)
    slots_.write(instruction.outputs[k], std::move(contents[k]));
  return position + 1;
}

}  // namespace smalti::internal::engine
