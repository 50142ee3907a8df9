#include "importers/onnx/control_flow/script.h"

#include <algorithm>

namespace smalti::internal::importers {
namespace {

using Flow = Instruction::Flow;

/// What must be known to know a slot's elements, from least to most.
enum class Source : uint8_t { Shapes, ShortIntegers, ShortReals, Data };

void findLifetimes(Script& script) {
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
  for (const SlotId slot : script.inputs) script.slots[slot].first = -1;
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
      if (!isMarked(it->outputs[k])) continue;
      if (it->opcode == Opcode::Move) mark(it->inputs[k]);
      if (it->flow == Flow::Arithmetic) std::for_each(it->inputs.begin(), it->inputs.end(), mark);
    }
  }
}

}  // namespace

StringTable::StringTable(const StringTable* base) : base_(base) { numberOf(""); }

int64_t StringTable::numberOf(std::string_view text) {
  for (const StringTable* table = this; table != nullptr; table = table->base_) {
    const auto found = table->numbers_.find(text);
    if (found != table->numbers_.end()) return found->second;
  }
  const int64_t number = std::ssize(texts_) + (base_ != nullptr ? std::ssize(base_->texts_) : 0);
  numbers_.emplace(texts_.emplace_back(text), number);
  return number;
}

const std::string& StringTable::operator[](int64_t number) const {
  const int64_t first = base_ != nullptr ? std::ssize(base_->texts_) : 0;
  if (number < 0 || number >= first + std::ssize(texts_))
    ops::invalidInput("the model uses a number as a string");
  return number < first ? base_->texts_[number] : texts_[number - first];
}

void StringTable::clear() {
  numbers_.clear();
  texts_.clear();
  numberOf("");
}

ops::Tensor numberStrings(const ops::Integers& shape, std::span<const std::string> strings,
                          StringTable& table) {
  const int64_t count = ops::Tensor(ops::ElementType::Int64, shape, nullptr).elements();
  if (count != std::ssize(strings))
    ops::invalidInput("a tensor needs {} strings, but has {}", count, strings.size());
  ops::Tensor numbers(ops::ElementType::Int64, shape);
  std::transform(strings.begin(), strings.end(), numbers.as<int64_t>().begin(),
                 [&](const std::string& text) { return table.numberOf(text); });
  return numbers;
}

std::vector<std::string> stringsOf(const ops::Tensor& numbers, const StringTable& table) {
  if (numbers.type() != ops::ElementType::Int64)
    ops::invalidInput("the model uses a number as a string");
  std::vector<std::string> strings;
  for (const int64_t number : numbers.as<int64_t>()) strings.push_back(table[number]);
  return strings;
}

const Parameter& Instruction::operator[](std::string_view name) const {
  static const Parameter absent;
  const auto found = parameters.find(name);
  return found == parameters.end() ? absent : found->second;
}

int64_t Instruction::integer(std::string_view name, int64_t fallback) const {
  const ops::Integers& integers = (*this)[name].integers;
  return integers.empty() ? fallback : integers[0];
}

std::string Instruction::text(std::string_view name) const {
  const std::vector<std::string>& texts = (*this)[name].texts;
  return texts.empty() ? "" : texts[0];
}

bool fitsOneGraph(const Script& script, const Declarations& inputs,
                  const std::vector<bool>& isShort) {
  std::vector<Source> sources(script.slots.size(), Source::Shapes);
  for (size_t i = 0; i < inputs.size(); ++i) {
    sources[script.inputs[i]] = !isShort[i]                    ? Source::Data
                                : ops::isFloat(inputs[i].type) ? Source::ShortReals
                                                               : Source::ShortIntegers;
  }
  const auto mostOf = [&](const std::vector<SlotId>& slots) {
    Source most = Source::Shapes;
    for (const SlotId slot : slots) most = slot == noSlot ? most : std::max(most, sources[slot]);
    return most;
  };
  for (const Instruction& instruction : script.instructions) {
    if (instruction.opcode > Opcode::Branch) return false;
    const auto& known =
        instruction.opcode == Opcode::Branch ? instruction.inputs : instruction.known;
    if (mostOf(known) == Source::Data) return false;

    Source source = instruction.flow == Flow::Sizes ? Source::Shapes : mostOf(instruction.inputs);
    const bool isFollowed = source == Source::Shapes ||
                            (source == Source::ShortIntegers && instruction.flow != Flow::Data);
    if (!isFollowed || instruction.flow == Flow::Chance) source = Source::Data;
    for (size_t k = 0; k < instruction.outputs.size(); ++k) {
      const SlotId slot = instruction.outputs[k];
      if (instruction.opcode == Opcode::Move) source = mostOf({instruction.inputs[k], slot});
      if (slot != noSlot) sources[slot] = source;
    }
  }
  return true;
}

void analyseSlots(Script& script) {
  findLifetimes(script);
  findSizes(script);
}

}  // namespace smalti::internal::importers
