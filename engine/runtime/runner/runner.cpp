#include "engine/runtime/runner/runner.h"

#include <algorithm>

#include "engine/runtime/runner/host_instruction.h"
#include "engine/support/stop.h"
#include "engine/support/text.h"
#include "ops/types/native_type.h"

namespace smalti::internal::engine {
namespace {

using Manner = Flights::Manner;

/// What stands among the views for a port that has none.
alignas(16) std::byte unread[16];
constexpr int64_t noElements[] = {0};
const TensorView absentInput{ElementType::Bool, {}, unread};
const TensorView absentOutput{ElementType::Bool, noElements, nullptr, true};

bool allPlain(const Declarations& ports) {
  return std::ranges::all_of(ports, &Declaration::isPlain);
}

/// `isRead` says of a port whether its view counts.
void checkTypes(const Declarations& ports, TensorViews tensors, std::string_view role,
                bool (Declaration::*isRead)() const) {
  if (tensors.size() != ports.size())
    invalidInput("the model has {} {}s, and {} were given", ports.size(), role, tensors.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    if (tensors[i].type == ports[i].type || !(ports[i].*isRead)()) continue;
    invalidInput("{} \"{}\" is {}, and the model's is {}", role, ports[i].name,
                 nameOf(tensors[i].type), nameOf(ports[i].type));
  }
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

Runner::Runner(std::shared_ptr<const ModelCode> model)
    : model_(std::move(model)),
      outline_(model_->outline()),
      script_(*outline_.script),
      inputPorts_(withoutStates(outline_.inputs, outline_.states, &StateBinding::input)),
      outputPorts_(withoutStates(outline_.outputs, outline_.states, &StateBinding::output)),
      hasPlainPorts_(outline_.states.empty() && allPlain(inputPorts_) && allPlain(outputPorts_)),
      states_(outline_),
      flights_(*outline_.device, states_.spoilage()),
      workspace_(flights_, script_.strings, outline_.mostRunBytes),
      slots_(*model_, flights_, workspace_),
      uses_(script_.instructions.size()) {}

Runner::~Runner() {
  try {
    flights_.drain();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is nobody left to tell
  }
}

// Finding a segment

bool Runner::viewOperands(const Segment& segment, const Use& use) {
  operands_.clear();
  auto binder = use.binders.begin();
  for (const SlotId slot : segment.inputs) {
    const std::optional<TensorView> view =
        slot == noSlot ? TensorView{ElementType::Bool, *binder++} : slots_.viewOf(slot);
    if (!view) return false;
    operands_.push_back(*view);
  }
  return true;
}

/// The guard holds for values and shapes for which it has held before.
bool Runner::recall(const Segment& segment, Use& use) {
  return use.executor && segment.spellValues(slots_, values_) && values_ == use.values &&
         viewOperands(segment, use) && use.executor->recall(operands_);
}

bool Runner::tryGuard(const Segment& segment, Use& use) {
  if (!segment.admits(slots_, use.symbols)) return false;
  if (!segment.graph) return true;
  segment.spellValues(slots_, use.values);
  use.binders.clear();
  const Graph& graph = segment.graph->graph();
  for (size_t i = 0; i < segment.inputs.size(); ++i) {
    if (segment.inputs[i] == noSlot)
      use.binders.push_back(evaluate(graph[graph.inputs[i].value].shape, use.symbols));
  }
  if (!use.executor) use.executor.emplace(segment.graph, flights_, arena_, outline_.stepByStep);
  viewOperands(segment, use);
  use.executor->select(operands_);
  return true;
}

Runner::Match Runner::match(int position) {
  std::list<Use>& uses = uses_[position];
  const auto find = [&](const auto& serves) -> Match {
    for (auto use = uses.begin(); use != uses.end(); ++use) {
      std::shared_ptr<const Segment> segment = use->segment.lock();
      if (!segment || segment->padded != padded_ || !serves(*segment, *use)) continue;
      uses.splice(uses.begin(), uses, use);
      return {std::move(segment), &uses.front()};
    }
    return {};
  };
  Match found = find([&](const Segment& it, Use& use) { return recall(it, use); });
  if (found.use == nullptr)
    found = find([&](const Segment& it, Use& use) { return !it.yields && tryGuard(it, use); });
  if (found.use != nullptr) return found;

  // Nothing is to be compiled for bad data, nor the model kept waiting for a value.
  if (!script_.isOneGraph) flights_.settle();
  const std::shared_ptr<const Segment> given = model_->segmentFor(position, slots_, padded_);
  const auto isGiven = [&](const Use& use) { return use.segment.lock() == given; };
  if (std::ranges::none_of(uses, isGiven)) uses.emplace_front().segment = given;
  hasStaleUses_ |= std::ranges::any_of(uses, [](const Use& use) { return use.segment.expired(); });
  found =
      find([&](const Segment& it, Use& use) { return &it == given.get() && tryGuard(it, use); });
  SMALTI_CHECK(found.use != nullptr);
  return found;
}

// Running one

void Runner::launch(const Match& found, const Observer& observe, bool launches) {
  const Segment& segment = *found.segment;
  Executor& executor = *found.use->executor;
  const std::span<std::byte*> places = executor.inputPlaces();
  Sequence held;
  for (size_t i = 0; i < places.size(); ++i) {
    const SlotId slot = segment.inputs[i];
    places[i] =
        slot != noSlot
            ? slots_.placeOf(slot, held)
            : held.emplace_back(workspace_.allocate(ElementType::Bool, {0}, true)).tensor.data();
  }
  if (workspace_.isLimited()) {
    auto bytes = static_cast<double>(executor.arenaBytes());
    for (const TensorView& output : segment.givesOutputs ? outputs_ : TensorViews())
      bytes += static_cast<double>(output.bytes());
    workspace_.admit(bytes);
  }
  executor.stage();
  if (launches) executor.replay();
  if (!observe) return;

  flights_.settle();
  const bool onDevice = !outline_.device->usesHostMemory();
  const Graph& graph = segment.graph->graph();
  viewOperands(segment, *found.use);
  std::vector<TensorView> inputs, outputs;
  for (size_t i = 0; i < places.size(); ++i)
    inputs.push_back({operands_[i].type, operands_[i].shape, places[i], onDevice});
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    outputs.push_back({graph[graph.outputs[i].value].type, executor.outputShapes()[i],
                       executor.outputPlaces()[i], onDevice});
  }
  observe(segment, executor, inputs, outputs);
}

int Runner::runSegment(const Match& found, const Observer& observe) {
  const Segment& segment = *found.segment;
  std::optional<Executor>& executor = found.use->executor;
  Sequence outputs;
  if (executor) {
    const Graph& graph = segment.graph->graph();
    for (size_t i = 0; i < graph.outputs.size(); ++i) {
      outputs.push_back(workspace_.allocate(graph[graph.outputs[i].value].type,
                                            executor->outputShapes()[i], true));
      executor->outputPlaces()[i] = outputs.back().tensor.data();
    }
    launch(found, observe);
    flights_.pace();
  }
  const SymbolValues& symbols = executor ? executor->symbols() : found.use->symbols;
  Contents contents;
  for (const Result& result : segment.results) {
    Sequence data;
    for (const Leftover& piece : result.pieces) data.push_back(datumOf(piece, outputs, symbols));
    contents.push_back(result.isSequence ? Content(std::move(data))
                       : data.empty()    ? Content(slots_.read(result.source))
                                         : Content(std::move(data[0])));
  }
  for (const SlotId slot : segment.consumed) slots_.write(slot, {});
  for (size_t k = 0; k < contents.size(); ++k)
    slots_.write(segment.results[k].slot, std::move(contents[k]));
  return segment.next;
}

// The two halves of a run

void Runner::follow(TensorViews inputs, const RunExtras& extras) {
  checkTypes(inputPorts_, inputs, "input", &Declaration::isTensor);
  inputs_ = inputs;
  if (!hasPlainPorts_) {
    arrangedInputs_.clear();
    for (size_t i = 0; i < inputs.size(); ++i)
      arrangedInputs_.push_back(inputPorts_[i].isTensor() ? inputs[i] : absentInput);
    states_.addInputs(arrangedInputs_);
    inputs_ = arrangedInputs_;
    if (!extras.others.empty()) flights_.drain();  // Any run may be writing those tensors
  }
  flights_.awaitWriters(inputs_);
  slots_.begin(inputs_, extras.others);
  last_ = {};
  for (int position = 0; position < std::ssize(script_.instructions);) {
    checkStop();
    const Instruction& instruction = script_.instructions[position];
    if (instruction.opcode != Opcode::Compute) {
      position = inContext(instruction.origin,
                           [&] { return runOnHost(outline_, position, slots_, workspace_); });
    } else if (Match found = match(position); !found.segment->givesOutputs) {
      position = runSegment(found, extras.observe);
    } else {
      shapes_ = &found.use->executor->outputShapes();
      last_ = std::move(found);
      return;
    }
  }
  findOutputShapes();
}

void Runner::findOutputShapes() {
  slotShapes_.clear();
  for (const Declaration& declared : outline_.outputs) {
    const Content& content = slots_.read(script_.outputs[slotShapes_.size()]);
    inContext(fmt::format("output \"{}\"", declared.name), [&] { checkKind(declared, content); });
    const auto* datum = std::get_if<Datum>(&content);
    slotShapes_.push_back(datum != nullptr ? datum->tensor.shape() : Integers());
  }
  shapes_ = &slotShapes_;
}

void Runner::arrangeOutputs(TensorViews outputs) {
  checkTypes(outputPorts_, outputs, "output", &Declaration::isPlain);
  outputs_ = callersOutputs_ = outputs;
  if (!hasPlainPorts_) {
    arrangedOutputs_.clear();
    for (size_t i = 0; i < outputs.size(); ++i)
      arrangedOutputs_.push_back(outputPorts_[i].isPlain() ? outputs[i] : absentOutput);
    states_.addOutputs(*shapes_, last_.segment ? last_.segment->graph.get() : nullptr,
                       flights_.queue(), arrangedInputs_, arrangedOutputs_);
    outputs_ = arrangedOutputs_;
  }
  for (size_t i = 0; i < outline_.outputs.size(); ++i) {
    const Declaration& declared = outline_.outputs[i];
    if (!outputs_[i].hasShape((*shapes_)[i]) && declared.isPlain()) {
      invalidInput("output \"{}\" has shape {}, and these inputs give {}", declared.name,
                   listOf(outputs_[i].shape), listOf((*shapes_)[i]));
    }
    if (outputs_[i].overlapsAny(outputs_.first(i)))
      invalidInput("output \"{}\" shares memory with another output", declared.name);
  }
}

void Runner::deliver(TensorViews outputs, const RunExtras& extras, bool launches) {
  if (extras.makeOutputs) {
    outputs =
        outline_.states.empty()
            ? extras.makeOutputs(*shapes_)
            : extras.makeOutputs(withoutStates(*shapes_, outline_.states, &StateBinding::output));
  }
  arrangeOutputs(outputs);
  flights_.awaitWriters(outputs_);
  Lane& lane = flights_.lane();
  if (last_.use != nullptr) {
    const std::span<std::byte*> places = last_.use->executor->outputPlaces();
    lane.placeOutputs(inputs_, outputs_, places);
    launch(last_, extras.observe, launches);
    if (launches) lane.sendOut(outputs_, places);
    return;
  }
  const std::vector<SlotId> slots =
      withoutStates(script_.outputs, outline_.states, &StateBinding::output);
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!outputPorts_[i].isPlain() && extras.receive) extras.receive(i, slots_.read(slots[i]));
  }
  if (!launches) return;
  std::vector<std::byte*> places(outputs_.size());
  lane.placeOutputs(inputs_, outputs_, places);
  for (size_t i = 0; i < places.size(); ++i) {
    if (outline_.outputs[i].isPlain())
      workspace_.copy(places[i], datumOf(slots_.read(script_.outputs[i])));
  }
  lane.sendOut(outputs_, places);
}

// The ways to run

template <class Work>
void Runner::carryOut(Manner manner, const Work& work) {
  const auto tidy = [&] {
    slots_.clear();
    workspace_.forgetStrings();
    last_ = {};
  };
  try {
    if (hasStaleUses_) {
      flights_.drain();
      for (std::list<Use>& uses : uses_)
        uses.remove_if([](const Use& it) { return it.segment.expired(); });
      hasStaleUses_ = false;
    }
    flights_.begin(manner);
    work();
  } catch (...) {
    tidy();
    try {
      flights_.abandon();
      // A loop that was stopped or refused may have gathered far more than any good run will need.
      workspace_.trim();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that failed has said why
    }
    throw;
  }
  tidy();
}

std::string Runner::runToEnd(TensorViews inputs, TensorViews outputs, const RunExtras& extras) {
  follow(inputs, extras);
  deliver(outputs, extras);
  if (last_.use != nullptr && last_.segment->graph->traits().lengthens &&
      !outline_.device->usesHostMemory())
    last_.use->executor->anticipate(inputs_, outputs_);
  return flights_.complete();
}

bool Runner::mayBePadded(TensorViews inputs) const {
  if (outputs_.size() == outline_.outputs.size()) return false;  // Nothing checked for it
  for (size_t i = 0; i < outputPorts_.size(); ++i) {
    if (!outputPorts_[i].isGenerator() && callersOutputs_[i].overlapsAny(inputs)) return false;
  }
  return true;
}

void Runner::run(TensorViews inputs, TensorViews outputs, const RunExtras& extras) {
  const bool wasPadded = padded_;
  try {
    carryOut(Manner::Awaited, [&] {
      std::string fault = runToEnd(inputs, outputs, extras);
      // Only a run can tell that the KV caches are padded. It leaves them as they were.
      if (!fault.empty() && mayBePadded(inputs)) {
        padded_ = true;
        fault = runToEnd(inputs, outputs, extras);
      }
      if (!fault.empty()) invalidInput("{}", fault);
    });
  } catch (...) {
    padded_ = wasPadded;
    throw;
  }
  states_.advance();
}

uint64_t Runner::submit(TensorViews inputs, TensorViews outputs, const RunExtras& extras) {
  carryOut(Manner::Submitted, [&] {
    follow(inputs, extras);
    deliver(outputs, extras);
  });
  states_.advance();
  return flights_.submitted();
}

void Runner::checkNotPageable(TensorViews tensors) const {
  const Device& device = *outline_.device;
  for (const TensorView& tensor : tensors) {
    if (tensor.onDevice || tensor.pinned || device.usesHostMemory()) continue;
    invalidInput("these tensors must be on {} or pinned; run and submit take any", device.name());
  }
}

void Runner::enqueue(TensorViews inputs, TensorViews outputs, ForeignStream stream,
                     const RunExtras& extras) {
  const auto work = [&] {
    follow(inputs, extras);
    deliver(outputs, extras);
  };
  carryOut(Manner::Enqueued, [&] {
    checkNotPageable(inputs);
    checkNotPageable(outputs);
    flights_.queue().divert(stream, std::cref(work));
  });
  flights_.enqueued();
  states_.advance();
}

Shapes Runner::outputShapes(TensorViews inputs, const RunExtras& extras) {
  Shapes shapes;
  carryOut(Manner::Enqueued, [&] {  // Which does not wait for other runs
    follow(inputs, extras);
    if (last_.use != nullptr && extras.observe)
      extras.observe(*last_.segment, *last_.use->executor, {}, {});
    shapes = withoutStates(*shapes_, outline_.states, &StateBinding::output);
    if (flights_.hasLaunched()) flights_.settle();
    flights_.abandon();
  });
  shapes.resize(outputPorts_.size());
  return shapes;
}

void Runner::rehearse(TensorViews inputs, TensorViews outputs, const RunExtras& extras) {
  carryOut(Manner::Awaited, [&] {
    if (const std::string fault = runToEnd(inputs, outputs, extras); !fault.empty())
      invalidInput("{}", fault);
  });
}

double Runner::time(TensorViews inputs, TensorViews outputs, int runs, const RunExtras& extras) {
  double seconds = 0;
  carryOut(Manner::Awaited, [&] {
    if (script_.isOneGraph) {
      checkNotPageable(inputs);
      checkNotPageable(outputs);
    }
    follow(inputs, extras);
    deliver(outputs, extras, false);
    seconds = flights_.queue().time([&] {
      for (int run = 0; run < runs; ++run) {
        follow(inputs, extras);
        deliver(outputs, extras);
      }
    });
    if (const std::string fault = flights_.complete(); !fault.empty()) invalidInput("{}", fault);
  });
  return seconds;
}

StateKeeper& Runner::states() {
  flights_.drain();
  return states_;
}

void Runner::resetStates() {
  states().reset();
  padded_ = false;
}

}  // namespace smalti::internal::engine
