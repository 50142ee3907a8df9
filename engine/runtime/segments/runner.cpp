#include "engine/runtime/segments/runner.h"

#include <algorithm>

#include "engine/support/stop.h"
#include "engine/support/text.h"
#include "ops/types/native_type.h"

namespace smalti::internal::engine {
namespace {

using importers::Declaration;

/// Integers so few are likely to be read by the host, and are cheap to send back.
constexpr int64_t mostHostElements = GraphBuilder::symbolicLimit;

void checkKind(const Declaration& declared, Content& content) {
  if (declared.optional && std::holds_alternative<std::monostate>(content)) return;
  const std::span<const Datum> data = declared.sequence
                                          ? std::span<const Datum>(sequenceOf(content))
                                          : std::span(&datumOf(content), 1);
  for (const Datum& datum : data) {
    if (datum.tensor.type() != declared.type) {
      invalidInput("it is {}, and the model's is {}", nameOf(datum.tensor.type()),
                   nameOf(declared.type));
    }
  }
}

/// Also notes which sizes the declaration leaves open.
void checkShape(const Declaration& declared, Datum& datum) {
  const Integers& shape = datum.tensor.shape();
  const auto admits = [](const Expr& size, int64_t given) {
    const Bounds bounds = size.bounds();
    return bounds.high >= Bounds::unbounded || (given >= bounds.low && given <= bounds.high);
  };
  if (!std::equal(declared.shape.begin(), declared.shape.end(), shape.begin(), shape.end(), admits))
    invalidInput("it has shape {}, but the model takes {}", listOf(shape),
                 toString(declared.shape));
  for (size_t k = 0; k < std::min<size_t>(shape.size(), GraphBuilder::rankLimit); ++k) {
    if (declared.shape[k].integer()) datum.provenance.varyingSizes &= ~(uint64_t{1} << k);
  }
}

TensorView viewOf(const Datum& datum) {
  return {datum.tensor.type(), datum.tensor.shape(), datum.tensor.data(), datum.onDevice};
}

Datum datumOf(const Leftover& piece, const Sequence& outputs, const SymbolValues& symbols) {
  Datum datum = piece.output >= 0 ? outputs[piece.output]
                : piece.constant  ? Datum{*piece.constant}
                                  : Datum{Tensor(piece.type, evaluate(piece.shape, symbols))};
  for (size_t i = 0; i < piece.elements.size(); ++i) {
    withNativeType(piece.type, [&]<class T>(T) {
      datum.tensor.as<T>()[i] = convert<T>(evaluate(piece.elements[i], symbols));
    });
  }
  datum.provenance = piece.provenance;
  return datum;
}

}  // namespace

Runner::Runner(const SegmentedModel& model)
    : model_(model),
      script_(model.script()),
      workspace_(model.device(), script_.strings, model.settings().mostRunBytes) {}

const Content& Runner::read(SlotId slot) const {
  static const Content nothing;
  return slot == noSlot ? nothing : script_.isConstant(slot) ? model_.constant(slot) : slots_[slot];
}

Contents Runner::run(Contents inputs, const Observer& observer) try {
  return runScript(std::move(inputs), observer);
} catch (...) {
  // A loop that was stopped or refused may have gathered far more than any good run will need.
  slots_.clear();
  workspace_.trim();
  throw;
}

Contents Runner::runScript(Contents inputs, const Observer& observer) {
  SMALTI_CHECK(inputs.size() == script_.inputs.size());
  std::erase_if(executors_, [](const auto& entry) { return entry.first.expired(); });
  slots_.assign(script_.slots.size(), {});
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Declaration& declared = model_.inputs()[i];
    inContext(fmt::format("input \"{}\"", declared.name), [&] {
      checkKind(declared, inputs[i]);
      auto* datum = std::get_if<Datum>(&inputs[i]);
      if (datum != nullptr) datum->provenance.format = declared.format;
      if (datum != nullptr && declared.ranked) checkShape(declared, *datum);
    });
    slots_[script_.inputs[i]] = std::move(inputs[i]);
  }
  for (int position = 0; position < std::ssize(script_.instructions);) {
    checkStop();
    const Instruction& instruction = script_.instructions[position];
    position = instruction.opcode == Opcode::Compute
                   ? runSegment(position, observer)
                   : inContext(instruction.origin, [&] { return runOnHost(position); });
  }
  Contents outputs;
  for (const Declaration& declared : model_.outputs()) {
    outputs.push_back(read(script_.outputs[outputs.size()]));
    inContext(fmt::format("output \"{}\"", declared.name),
              [&] { checkKind(declared, outputs.back()); });
  }
  slots_.clear();
  return outputs;
}

int Runner::runSegment(int position, const Observer& observer) {
  SymbolValues symbols;
  const auto segment = model_.segmentFor(position, slots_, workspace_, symbols);
  const Sequence outputs = segment->graph ? runGraph(segment, symbols, observer) : Sequence();
  Contents contents;
  for (const Result& result : segment->results) {
    Sequence data;
    for (const Leftover& piece : result.pieces) data.push_back(datumOf(piece, outputs, symbols));
    contents.push_back(result.isSequence ? Content(data)
                       : data.empty()    ? read(result.source)
                                         : Content(data[0]));
  }
  for (const SlotId slot : segment->consumed) slots_[slot] = {};
  for (size_t k = 0; k < contents.size(); ++k)
    slots_[segment->results[k].slot] = std::move(contents[k]);
  return segment->next;
}

Sequence Runner::runGraph(const std::shared_ptr<const Segment>& segment,
                          const SymbolValues& symbols, const Observer& observer) {
  const Graph& graph = segment->graph->model().graph;
  Sequence binders, outputs;
  binders.reserve(segment->inputs.size());
  std::vector<TensorView> inputViews, outputViews;
  for (const SlotId slot : segment->inputs) {
    if (slot == noSlot) {
      const Value& port = graph[graph.inputs[inputViews.size()].value];
      binders.push_back(workspace_.allocate(port.type, evaluate(port.shape, symbols), true));
    }
    Datum& datum = slot == noSlot ? binders.back() : std::get<Datum>(slots_[slot]);
    // Once, however many trips of a loop read it.
    if (datum.tensor.elements() > mostHostElements) datum = workspace_.onDevice(datum);
    inputViews.push_back(viewOf(datum));
  }
  for (const Port& port : graph.outputs) {
    const Value& value = graph[port.value];
    const bool isForHost = !isFloat(value.type) &&
                           product(value.shape).integer().value_or(INT64_MAX) <= mostHostElements;
    outputs.push_back(workspace_.allocate(value.type, evaluate(value.shape, symbols), !isForHost));
  }
  for (const Datum& output : outputs) outputViews.push_back(viewOf(output));
  Executor& executor = executors_.try_emplace(segment, segment->graph).first->second;
  if (workspace_.isLimited())
    workspace_.admit(static_cast<double>(executor.scheduleFor(inputViews)->plan.arenaBytes));
  executor.run(inputViews, outputViews);
  if (observer) observer(*segment, executor, inputViews, outputViews);
  return outputs;
}

int Runner::runOnHost(int position) {
  const Instruction& instruction = script_.instructions[position];
  const std::vector<SlotId>& slots = instruction.inputs;
  const auto integer = [&](int input) { return workspace_.integerOf(read(slots[input])); };
  const auto isLastUse = [&](SlotId slot) {
    return slot != noSlot && !script_.isConstant(slot) &&
           std::count(slots.begin(), slots.end(), slot) == 1 &&
           (script_.slots[slot].last == position ||
            std::count(instruction.outputs.begin(), instruction.outputs.end(), slot) > 0);
  };
  switch (instruction.opcode) {
    case Opcode::Jump: return instruction.target;
    case Opcode::Branch: return integer(0) != 0 ? position + 1 : instruction.target;
    case Opcode::Test: {
      const bool goesOn = (slots[1] == noSlot || integer(0) < integer(1)) &&
                          (slots[2] == noSlot || integer(2) != 0);
      return goesOn ? position + 1 : instruction.target;
    }
    case Opcode::Repeat:
      slots_[slots[0]] = scalarOf(ElementType::Int64, integer(0) + 1);
      return instruction.target;
    case Opcode::SequenceAt: {
      const Content& whole = read(slots[0]);
      const auto* sequence = std::get_if<Sequence>(&whole);
      if (sequence == nullptr && instruction.integer("broadcast") == 0)
        invalidInput("the first input is not a sequence");
      const int64_t size = sequence != nullptr ? std::ssize(*sequence) : 0;
      slots_[instruction.outputs[0]] =
          sequence != nullptr ? (*sequence)[placeOf(integer(1), size, size)] : whole;
      return position + 1;
    }
    default: break;
  }
  Contents contents;
  for (const SlotId slot : slots)
    contents.push_back(isLastUse(slot) ? std::exchange(slots_[slot], {}) : Content(read(slot)));
  if (instruction.opcode != Opcode::Move) {
    contents.resize(std::max<size_t>(contents.size(), 3));
    contents = model_.hostStep(position)(contents, workspace_);
  }
  if (instruction.opcode >= Opcode::StringConcat) {  // These steps allocate for themselves
    for (Content& content : contents) {
      Tensor& made = std::get<Datum>(content).tensor;
      made = workspace_.adopt(made);
    }
  }
  for (size_t k = 0; k < instruction.outputs.size(); ++k)
    slots_[instruction.outputs[k]] = std::move(contents[k]);
  return position + 1;
}

}  // namespace smalti::internal::engine
