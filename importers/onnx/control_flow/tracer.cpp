#include "importers/onnx/control_flow/tracer.h"

#include <algorithm>

#include "ops/graph/routine.h"
#include "ops/library/common/support.h"
#include "ops/support/error.h"

namespace smalti::internal::importers {
namespace {

using enum ElementType;

/// A loop is unrolled if it has so few trips, while all that one trace unrolls has so few
/// instructions.
constexpr int64_t mostUnrolledTrips = 8;
constexpr int64_t mostUnrolledInstructions = 1024;
/// Longer sequences are left to the host.
constexpr int64_t longestTracedSequence = 64;

/// Operators take a symbolic size to be positive where they clamp or check an index into it. So a
/// count that could empty what `value` reads, while the read still happens, must not be zero.
void requireElements(GraphBuilder& builder, const Value& value) {
  // The library's routines loop over what there is.
  const auto* call = std::get_if<RoutineCall>(&value.definition);
  if (call && call->isBuiltIn()) return;
  const bool readsByElement = !call && !std::holds_alternative<Scatter>(value.definition);
  const auto check = [&](const Expr& node, const Expr& elements) {
    for (const Expr& count : countsIn(elements)) {
      const auto atZero = [&](const Expr& size) { return substitute(size, {count}, {0}); };
      if (isTrue(atZero(elements) > 0)) continue;
      const Expr isUnread =
          call ? boolean(false)
               : (atZero(countOf(collect(node, Op::Axis))) < 1) |
                     (readsByElement ? atZero(product(value.shape)) < 1 : boolean(false));
      builder.require((count > 0) | isUnread, "it reads an empty tensor");
    }
  };
  forEachBody(value.definition, [&](const Expr& body) {
    for (const Expr& read : collect(body, Op::Load)) {
      if (isTrue(read.mask()) || has(read, Op::CheckedIndex) || call)
        check(read, product(builder.graph()[read.id()].shape));
    }
    for (const Expr& index : collect(body, Op::CheckedIndex)) check(index, index.operand(1));
  });
}

}  // namespace

SlotId slotOfCount(const Instruction& instruction) {
  return instruction.integer(cutsToCount) != 0 ? instruction.known[0] : noSlot;
}

Exprs countsIn(const Expr& size) {
  Exprs counts = collect(size, Op::Symbol);
  std::erase_if(counts, [](const Expr& it) { return it.bounds().low > 0; });
  return counts;
}

/// Makes each of the script's constants once.
Array Tracer::constantOf(SlotId slot) {
  if (slot == noSlot) return {};
  if (!constants_.contains(slot)) {
    const Instruction& instruction = script_.constants[script_.slots[slot].constant];
    const Arrays inputs =
        mapped(instruction.inputs, [&](const SlotId input) { return constantOf(input); });
    builder_.setOrigin(instruction.origin);
    Arrays outputs =
        inContext(instruction.origin, [&] { return instruction.build(builder_, inputs); });
    outputs.resize(instruction.outputs.size());
    for (size_t k = 0; k < outputs.size(); ++k) constants_[instruction.outputs[k]] = outputs[k];
  }
  return constants_.at(slot);
}

Tracer::Item Tracer::itemOf(SlotId slot) {
  if (slot == noSlot) return {};
  if (const auto found = items_.find(slot); found != items_.end()) return found->second;
  if (script_.isConstant(slot)) return {noSlot, {constantOf(slot)}};
  touched_.insert(slot);
  return {slot};
}

Array Tracer::arrayOf(SlotId slot, bool byValue) {
  if (slot == noSlot) return {};
  const Item item = itemOf(slot);
  if (item.source != noSlot) return operand(item.source, slot, byValue);
  if (item.isSequence || item.arrays.empty()) {
    invalidInput("a tensor is needed, and {} is given",
                 item.isSequence ? "a sequence" : "an empty optional");
  }
  return item.arrays[0];
}

Array Tracer::operand(SlotId source, SlotId, bool) {
  internalError("slot {} is read before it is written", source);
}

std::optional<bool> Tracer::decide(const Array& condition) {
  if (condition.type != Bool) invalidInput("input cond cannot be {}", nameOf(condition.type));
  const Exprs elements = builder_.sizesOf(condition, "cond");
  if (elements.size() != 1) invalidInput("cond has {} elements, but needs one", elements.size());
  if (!elements[0].integer()) {
    unsupported("the condition is {}, which needs the inputs' shapes to be pinned",
                toString(elements[0]));
  }
  return elements[0] != 0;
}

std::optional<Exprs> Tracer::elementsOf(const Array& array) {
  return isFloat(array.type) ? std::nullopt : builder_.knownSizesOf(array);
}

/// The one integer in a slot, if it is the same in every run that the graph will do.
std::optional<int64_t> Tracer::integerIn(SlotId slot) {
  const Item item = itemOf(slot);
  if (item.isSequence || item.arrays.empty()) return std::nullopt;
  const auto elements = elementsOf(item.arrays[0]);
  return elements && elements->size() == 1 ? elements->front().integer() : std::nullopt;
}

bool Tracer::step() {
  if (next_ == std::ssize(code_)) return false;
  const int position = next_++;
  const Instruction& instruction = code_[position];
  if (inContext(instruction.within + instruction.origin, [&] { return follow(instruction); }))
    return true;
  next_ = position;
  return false;
}

void Tracer::checkEnded() const {
  if (next_ == std::ssize(code_)) return;
  unsupported("{}{}: it needs the host, so the model is not one graph", code_[next_].within,
              code_[next_].origin);
}

bool Tracer::follow(const Instruction& instruction) {
  const std::vector<SlotId>& inputs = instruction.inputs;
  switch (instruction.opcode) {
    case Opcode::Compute: return compute(instruction);
    case Opcode::Move: {
      const auto moved = mapped(inputs, [&](const SlotId input) { return itemOf(input); });
      for (size_t k = 0; k < moved.size(); ++k) items_[instruction.outputs[k]] = moved[k];
      return true;
    }
    case Opcode::Jump: next_ = instruction.target; return true;
    case Opcode::Branch: {
      const std::optional<bool> holds = decide(arrayOf(inputs[0], true));
      if (holds == false) next_ = instruction.target;
      return holds.has_value();
    }
    case Opcode::Test: return test(instruction);
    case Opcode::Repeat: {
      const auto counter = integerIn(inputs[0]);
      if (!counter) return false;
      set(inputs[0], builder_.literal(Int64, {}, {*counter + 1}));
      next_ = instruction.target;
      return true;
    }
    default: builder_.setOrigin(instruction.origin); return followSequence(instruction);
  }
}

bool Tracer::compute(const Instruction& instruction) {
  const std::vector<SlotId>& known = instruction.known;
  if (!std::ranges::all_of(known, [&](SlotId slot) { return isKnown(slot); })) return false;
  Arrays inputs;
  for (const SlotId slot : instruction.inputs)
    inputs.push_back(arrayOf(slot, std::ranges::count(known, slot) > 0));
  builder_.setOrigin(instruction.origin);
  const size_t firstNew = builder_.graph().values.size();
  const Arrays outputs = instruction.build(builder_, inputs);
  for (size_t id = firstNew; !script_.isOneGraph && id < builder_.graph().values.size(); ++id)
    requireElements(builder_, builder_.graph().values[id]);
  for (size_t k = 0; k < std::min(outputs.size(), instruction.outputs.size()); ++k) {
    if (outputs[k]) set(instruction.outputs[k], outputs[k]);
  }
  return true;
}

bool Tracer::test(const Instruction& instruction) {
  const std::vector<SlotId>& inputs = instruction.inputs;
  const auto counter = integerIn(inputs[0]), limit = integerIn(inputs[1]);
  const auto goesOn = inputs[2] == noSlot ? 1 : integerIn(inputs[2]);
  if (!counter || !limit || !goesOn) return false;
  if (*goesOn == 0 || *counter >= *limit) {
    next_ = instruction.target;
    return true;
  }
  if (*counter > 0) return true;
  if (*limit > mostUnrolledTrips) return false;
  unrolled_ += *limit * (instruction.target - next_);
  return unrolled_ <= mostUnrolledInstructions;
}

bool Tracer::followSequence(const Instruction& instruction) {
  using enum Opcode;
  std::vector<SlotId> inputs = instruction.inputs;
  const Opcode opcode = instruction.opcode;
  const SlotId output = instruction.outputs[0];
  if (opcode == SequenceConstruct && std::ssize(inputs) <= longestTracedSequence) {
    Item sequence{.isSequence = true};
    for (const SlotId input : inputs) sequence.arrays.push_back(arrayOf(input));
    return setSequence(output, sequence.arrays);
  }
  inputs.resize(3, noSlot);
  if (opcode == Split) return splitUp(instruction, inputs);
  Item item = itemOf(inputs[0]);
  Arrays& arrays = item.arrays;
  const int64_t size = std::ssize(arrays);
  if (!item.isSequence) return false;
  if (opcode == SequenceLength && instruction.inputs.size() == 1) {
    set(output, builder_.literal(Int64, {}, {size}));
    return true;
  }
  if (opcode == Join && size > 0) {
    const int64_t axis = instruction.integer("axis");
    for (Array& array : arrays) {
      if (instruction.integer("new_axis") != 0) array = unsqueeze(array, {axis});
    }
    set(output, concat(arrays, axis));
    return true;
  }
  if (opcode != SequenceAt && opcode != SequenceErase && opcode != SequenceInsert) return false;
  const int64_t count = size + (opcode == SequenceInsert ? 1 : 0);
  const SlotId given = inputs[opcode == SequenceInsert ? 2 : 1];
  const auto position = given == noSlot ? count - 1 : integerIn(given);
  if (!position) return false;
  const auto place = arrays.begin() + placeOf(*position, size, count);
  if (opcode == SequenceAt) {
    set(output, *place);
    return true;
  }
  if (opcode == SequenceErase) arrays.erase(place);
  if (opcode == SequenceInsert) arrays.insert(place, arrayOf(inputs[1]));
  return setSequence(output, arrays);
}

/// What it refuses, the host reports.
bool Tracer::setSequence(SlotId slot, const Arrays& arrays) {
  const auto differs = [&](const Array& array) { return array.type != arrays[0].type; };
  if (std::ssize(arrays) > longestTracedSequence ||
      std::any_of(arrays.begin(), arrays.end(), differs))
    return false;
  items_[slot] = {noSlot, arrays, true};
  return true;
}

bool Tracer::splitUp(const Instruction& instruction, const std::vector<SlotId>& inputs) {
  if (inputs[1] != noSlot && !script_.isConstant(inputs[1])) return false;
  const Array whole = arrayOf(inputs[0]);
  const int axis = checkedAxis(instruction.integer("axis"), whole.rank());
  if (!whole.shape[axis].integer()) return false;
  const auto given = inputs[1] == noSlot ? std::nullopt : builder_.constantOf(arrayOf(inputs[1]));
  const Integers sizes = partsOf(*whole.shape[axis].integer(), given);
  if (sizes.empty() || std::ssize(sizes) > longestTracedSequence) return false;
  Arrays parts = split(whole, axis, {sizes.begin(), sizes.end()});
  for (Array& piece : parts) {
    if (!given && instruction.integer("keepdims", 1) == 0) piece = squeeze(piece, Integers{axis});
  }
  return setSequence(instruction.outputs[0], parts);
}

}  // namespace smalti::internal::importers
