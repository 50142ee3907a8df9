#include "importers/onnx/control_flow/analyse_script.h"

#include <algorithm>
#include <utility>

#include "importers/onnx/control_flow/script_writer.h"

namespace smalti::internal::importers {
namespace {

/// What must be known to know a slot's elements, from least to most.
enum class Source : uint8_t { Shapes, ShortIntegers, ShortReals, Data };

/// A constant is made by recursion, so a longer chain of them is left to the graph's passes.
constexpr int constantDepthLimit = 16;

/// Compiling for each value of a short list is reasonable; for each image it is not.
bool isShortList(const Declaration& input) {
  double elements = 1;
  for (const Expr& size : input.shape) {
    if (!size.integer()) return input.shape.size() == 1;
    elements *= static_cast<double>(*size.integer());
  }
  return elements <= GraphBuilder::symbolicLimit;
}

/// The inputs on whose elements those of one output depend.
std::span<const SlotId> sourcesOf(const Instruction& instruction, size_t output) {
  const std::span<const SlotId> inputs = instruction.inputs;
  if (instruction.opcode == Opcode::Move) return inputs.subspan(output, 1);
  if (instruction.flow == Flow::Conversion) return inputs.first(std::min<size_t>(inputs.size(), 1));
  return instruction.flow == Flow::Sizes ? inputs.first(0) : inputs;
}

/// The inputs whose elements a graph's builder must know.
std::span<const SlotId> neededBy(const Instruction& instruction) {
  return instruction.opcode == Opcode::Branch ? instruction.inputs : instruction.known;
}

bool fitsOneGraph(const Script& script, const Declarations& inputs) {
  std::vector<Source> sources(script.slots.size(), Source::Shapes);
  for (size_t i = 0; i < inputs.size(); ++i) {
    sources[i] = !isShortList(inputs[i])   ? Source::Data
                 : isFloat(inputs[i].type) ? Source::ShortReals
                                           : Source::ShortIntegers;
  }
  const auto mostOf = [&](std::span<const SlotId> slots) {
    Source most = Source::Shapes;
    for (const SlotId slot : slots) most = slot == noSlot ? most : std::max(most, sources[slot]);
    return most;
  };
  for (const Instruction& instruction : script.instructions) {
    if (instruction.opcode > Opcode::Branch || mostOf(neededBy(instruction)) == Source::Data)
      return false;
    for (size_t k = 0; k < instruction.outputs.size(); ++k) {
      const Source source = mostOf(sourcesOf(instruction, k));
      const bool isFollowed = instruction.opcode == Opcode::Move || source == Source::Shapes ||
                              (source == Source::ShortIntegers && instruction.flow != Flow::Data);
      Source& known = sources[instruction.outputs[k]];  // Each branch of an If writes it
      known =
          isFollowed && instruction.flow != Flow::Chance ? std::max(known, source) : Source::Data;
    }
  }
  return true;
}

/// Makes constants of the Computes that read only constants, so that each segment that needs one
/// builds it for itself.
void hoistConstants(Script& script) {
  std::vector<int> depths(script.slots.size(), 1);
  std::vector<int> newPositions;
  std::vector<Instruction> kept;
  for (Instruction& instruction : script.instructions) {
    newPositions.push_back(static_cast<int>(kept.size()));
    int depth = instruction.opcode == Opcode::Compute ? 1 : INT32_MAX;
    for (const SlotId slot : instruction.inputs) {
      if (slot != noSlot)
        depth = std::max(depth, script.isConstant(slot) ? depths[slot] + 1 : INT32_MAX);
    }
    if (depth > constantDepthLimit) {
      kept.push_back(std::move(instruction));
      continue;
    }
    for (const SlotId slot : instruction.outputs) {
      depths[slot] = depth;
      script.slots[slot].constant = static_cast<int>(script.constants.size());
    }
    script.constants.push_back(std::move(instruction));
  }
  newPositions.push_back(static_cast<int>(kept.size()));
  for (Instruction& instruction : kept) instruction.target = newPositions[instruction.target];
  script.instructions = std::move(kept);
}

void findLifetimes(Script& script, size_t inputs) {
  const auto eachSlot = [&](int position, const auto& visit) {
    const Instruction& instruction = script.instructions[position];
    for (const auto* slots : {&instruction.inputs, &instruction.outputs}) {
      for (const SlotId slot : *slots) {
        if (slot != noSlot) visit(script.slots[slot]);
      }
    }
  };
  const int end = static_cast<int>(script.instructions.size());
  for (int position = end; position-- > 0;) {
    for (const SlotId slot : script.instructions[position].outputs) {
      if (slot != noSlot) script.slots[slot].first = position;
    }
  }
  for (size_t slot = 0; slot < inputs; ++slot) script.slots[slot].first = -1;
  for (int position = 0; position < end; ++position) {
    eachSlot(position, [&](SlotInfo& slot) { slot.last = position; });
    const Instruction& instruction = script.instructions[position];
    if (instruction.opcode != Opcode::Repeat) continue;
    // What a loop uses from outside, its next trip uses too.
    for (int inner = instruction.target; inner < position; ++inner) {
      eachSlot(inner, [&](SlotInfo& slot) {
        if (slot.first < instruction.target) slot.last = position;
      });
    }
  }
  for (const SlotId slot : script.outputs) script.slots[slot].last = end;
}

void findSizes(Script& script) {
  const auto mark = [&](SlotId slot) {
    if (slot != noSlot) script.slots[slot].holdsSizes = true;
  };
  const auto isMarked = [&](SlotId slot) {
    return slot != noSlot && script.slots[slot].holdsSizes;
  };
  int loops = 0;
  for (auto it = script.instructions.rbegin(); it != script.instructions.rend(); ++it) {
    loops += (it->opcode == Opcode::Repeat) - (it->opcode == Opcode::Test);
    std::for_each(it->known.begin(), it->known.end(), mark);
    // In a loop the condition's operands change with each trip, and are cheaper as data.
    if (it->opcode == Opcode::Branch && loops == 0) mark(it->inputs[0]);
    for (size_t k = 0; k < it->outputs.size(); ++k) {
      const bool isFollowed = it->opcode == Opcode::Move || it->flow == Flow::Arithmetic ||
                              it->flow == Flow::Conversion;
      if (isFollowed && isMarked(it->outputs[k])) std::ranges::for_each(sourcesOf(*it, k), mark);
    }
  }
}

}  // namespace

std::vector<bool> slotsNeededByValue(const Script& script, std::span<const Instruction> code) {
  std::vector<bool> needed(script.slots.size());
  const auto mark = [&](SlotId slot) {
    if (slot != noSlot) needed[slot] = true;
  };
  for (auto it = code.rbegin(); it != code.rend(); ++it) {
    for (size_t k = 0; k < it->outputs.size(); ++k) {
      if (needed[it->outputs[k]]) std::ranges::for_each(sourcesOf(*it, k), mark);
    }
    std::ranges::for_each(neededBy(*it), mark);
  }
  return needed;
}

std::vector<bool> slotsThatSteer(const Script& script) {
  std::vector<bool> steers(script.slots.size());
  bool hasGrown = true;
  const auto mark = [&](SlotId slot) {
    if (slot != noSlot && !steers[slot]) steers[slot] = hasGrown = true;
  };
  // A loop carries values back to earlier instructions, so one pass may not find all.
  while (std::exchange(hasGrown, false)) {
    for (auto it = script.instructions.rbegin(); it != script.instructions.rend(); ++it) {
      if (it->opcode == Opcode::Branch || it->opcode == Opcode::Test)
        std::ranges::for_each(it->inputs, mark);
      if (it->opcode == Opcode::SequenceLength || it->opcode == Opcode::OptionalHasElement)
        continue;
      for (size_t k = 0; k < it->outputs.size(); ++k) {
        if (it->outputs[k] != noSlot && steers[it->outputs[k]])
          std::ranges::for_each(sourcesOf(*it, k), mark);
      }
    }
  }
  return steers;
}

void analyseScript(Script& script, const Declarations& inputs, bool isBeyondGraphs) {
  script.isOneGraph = !isBeyondGraphs && fitsOneGraph(script, inputs);
  if (!script.isOneGraph) {
    hoistConstants(script);
    findLifetimes(script, inputs.size());
    findSizes(script);
    return;
  }
  const std::vector<bool> needed = slotsNeededByValue(script, script.instructions);
  for (SlotId slot = 0; slot < std::ssize(inputs); ++slot) {
    if (needed[slot] && isShortList(inputs[slot])) script.inputsByValue.push_back(slot);
  }
}

}  // namespace smalti::internal::importers
