#include "engine/runtime/host_ops/host_steps.h"

#include <numeric>

#include "engine/support/text.h"
#include "ops/library/common/support.h"

namespace smalti::internal::engine {
namespace {

bool isThere(const Content& content) { return !std::holds_alternative<std::monostate>(content); }

RecycledList<int64_t> shapeOf(const Datum& datum) {
  return {datum.tensor.shape().begin(), datum.tensor.shape().end()};
}

int64_t productOf(std::span<const int64_t> shape, size_t begin, size_t end) {
  return std::accumulate(shape.begin() + begin, shape.begin() + end, int64_t{1},
                         std::multiplies<>());
}

/// A sequence takes memory of its own, even if it holds one tensor many times.
void admitOneMore(const Sequence& sequence, const Workspace& workspace) {
  workspace.admit(static_cast<double>((sequence.size() + 1) * 2 * sizeof(Datum)));
}

void insert(Sequence& sequence, int64_t place, const Datum& element) {
  if (!sequence.empty() && sequence[0].tensor.type() != element.tensor.type()) {
    invalidInput("a sequence of {} cannot hold {}", nameOf(sequence[0].tensor.type()),
                 nameOf(element.tensor.type()));
  }
  // Its neighbours' sizes may differ, and the same code will meet them all.
  sequence.insert(sequence.begin() + place, element)->provenance.varyingElements = ~uint64_t{0};
}

Content construct(const Instruction& instruction, Contents& inputs, Workspace&) {
  Sequence sequence;
  for (size_t k = 0; k < instruction.inputs.size(); ++k)
    insert(sequence, std::ssize(sequence), datumOf(inputs[k]));
  return sequence;
}

Content edit(const Instruction& instruction, Contents& inputs, Workspace& workspace) {
  const bool inserts = instruction.opcode == Opcode::SequenceInsert;
  Sequence& sequence = sequenceOf(inputs[0]);
  const int64_t size = std::ssize(sequence), count = size + (inserts ? 1 : 0);
  const Content& position = inputs[inserts ? 2 : 1];
  const int64_t place = importers::placeOf(
      isThere(position) ? workspace.integerOf(position) : count - 1, size, count);
  if (inserts) {
    admitOneMore(sequence, workspace);
    insert(sequence, place, datumOf(inputs[1]));
  } else {
    sequence.erase(sequence.begin() + place);
  }
  return std::move(inputs[0]);
}

Content length(const Instruction&, Contents& inputs, Workspace&) {
  const size_t size = sequenceOf(inputs[0]).size();
  for (const Content& input : inputs) {
    const auto* other = std::get_if<Sequence>(&input);
    if (other != nullptr && other->size() != size)
      invalidInput("the sequences have {} and {} tensors", size, other->size());
  }
  return scalarOf(ElementType::Int64, static_cast<int64_t>(size));
}

Content hasElement(const Instruction&, Contents& inputs, Workspace&) {
  return scalarOf(ElementType::Bool, isThere(inputs[0]) ? 1 : 0);
}

Content splitUp(const Instruction& instruction, Contents& inputs, Workspace& workspace) {
  const Datum whole = workspace.onDevice(datumOf(inputs[0]));
  const std::span<const int64_t> shape = whole.tensor.shape();
  const int axis = checkedAxis(instruction.integer("axis"), static_cast<int>(shape.size()));
  std::optional<Tensor> split;
  if (isThere(inputs[1])) split = workspace.onHost(datumOf(inputs[1]));
  const int64_t rows = productOf(shape, 0, axis);
  const int64_t unit = productOf(shape, axis + 1, shape.size()) * bytesOf(whole.tensor.type());
  Sequence parts;
  int64_t start = 0;
  for (const int64_t size : importers::partsOf(shape[axis], split)) {
    Integers partShape(shape.begin(), shape.end());
    partShape[axis] = size;
    if (!split && instruction.integer("keepdims", 1) == 0)
      partShape.erase(partShape.begin() + axis);
    admitOneMore(parts, workspace);
    Datum& part = parts.emplace_back(workspace.allocate(whole.tensor.type(), partShape));
    part.provenance = {.varyingSizes = 0, .format = whole.provenance.format};
    workspace.copyRows(part.tensor.data(), size * unit, whole.tensor.data() + start * unit,
                       shape[axis] * unit, rows, size * unit);
    start += size;
  }
  return parts;
}

Content joinUp(const Instruction& instruction, Contents& inputs, Workspace& workspace) {
  Sequence& parts = sequenceOf(inputs[0]);
  if (parts.empty() && isThere(inputs[1])) return inputs[1];
  if (parts.empty() && instruction.inputs.size() > 1)
    unsupported("it made no trips, and the model does not declare the type of what it collects");
  if (parts.empty()) invalidInput("the sequence is empty");

  const bool stacks = instruction.integer("new_axis") != 0;
  const RecycledList<int64_t> first = shapeOf(parts[0]);
  const int axis =
      checkedAxis(instruction.integer("axis"), static_cast<int>(first.size()) + (stacks ? 1 : 0));
  const auto extentOf = [&](const Datum& part) { return stacks ? 1 : part.tensor.shape()[axis]; };
  int64_t extent = 0;
  for (const Datum& part : parts) {
    RecycledList<int64_t> shape = shapeOf(part);
    if (!stacks && shape.size() == first.size()) shape[axis] = first[axis];
    if (shape != first)
      invalidInput("cannot join shapes {} and {}", listOf(first), listOf(part.tensor.shape()));
    extent += extentOf(part);
  }
  RecycledList<int64_t> shape = first;
  if (stacks) shape.insert(shape.begin() + axis, 0);
  shape[axis] = extent;

  Datum whole = workspace.allocate(parts[0].tensor.type(), shape);
  whole.provenance = {.varyingSizes = uint64_t{1} << axis, .format = parts[0].provenance.format};
  const int64_t unit = productOf(shape, axis + 1, shape.size()) * bytesOf(whole.tensor.type());
  int64_t start = 0;
  for (Datum& part : parts) {
    part = workspace.onDevice(part);
    const int64_t bytes = extentOf(part) * unit;
    workspace.copyRows(whole.tensor.data() + start, extent * unit, part.tensor.data(), bytes,
                       productOf(shape, 0, axis), bytes);
    start += bytes;
  }
  return whole;
}

HostStep stepOf(const Instruction& instruction, StepMaker library) {
  const auto ofOneOutput = [&](auto* step) {
    return [step, &instruction](Contents& inputs, Workspace& workspace) {
      Contents outputs;  // Not a list in braces, which would copy a sequence
      outputs.push_back(step(instruction, inputs, workspace));
      return outputs;
    };
  };
  switch (instruction.opcode) {
    case Opcode::OptionalHasElement: return ofOneOutput(hasElement);
    case Opcode::SequenceConstruct: return ofOneOutput(construct);
    case Opcode::SequenceInsert:
    case Opcode::SequenceErase: return ofOneOutput(edit);
    case Opcode::SequenceLength: return ofOneOutput(length);
    case Opcode::Split: return ofOneOutput(splitUp);
    case Opcode::Join: return ofOneOutput(joinUp);
    case Opcode::RegexFullMatch:
    case Opcode::ImageDecoder: return library(instruction);
    default: return instruction.opcode < Opcode::StringConcat ? nullptr : stringStep(instruction);
  }
}

}  // namespace

std::vector<HostStep> hostStepsOf(const Script& script, StepMaker library) {
  std::vector<HostStep> steps;
  for (const Instruction& instruction : script.instructions)
    steps.push_back(inContext(instruction.origin, [&] { return stepOf(instruction, library); }));
  return steps;
}

}  // namespace smalti::internal::engine
