#include "engine/runtime/runner/runner.h"

#include <algorithm>

#include "engine/support/stop.h"
#include "engine/support/text.h"

namespace smalti::internal::engine {
namespace {

using Manner = Flights::Manner;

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

std::byte unread[1];
constexpr int64_t noElements[] = {0};

}  // namespace

const TensorView absentInput{ElementType::Bool, {}, unread};
const TensorView absentOutput{ElementType::Bool, noElements, nullptr, true};

Runner::~Runner() {
  try {
    flights_.drain();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is nobody left to tell
  }
}

// The two halves of a run

void Runner::follow(TensorViews inputs, const RunExtras& extras) {
  checkTypes(inputPorts_, inputs, "input", &Declaration::isTensor);
  inputs_ = inputs;
  if (!outline_.states.empty()) {
    arrangedInputs_.assign(inputs.begin(), inputs.end());
    states_.addInputs(arrangedInputs_);
    inputs_ = arrangedInputs_;
  }
  if (!extras.others.empty()) flights_.drain();  // Any run may be writing those tensors
  flights_.awaitWriters(inputs_);
  slots_.begin(inputs_, extras.others);
  last_ = {};
  for (int position = 0; position < std::ssize(script_.instructions);) {
    if (position > 0) checkStop();
    const Instruction& instruction = script_.instructions[position];
    if (instruction.opcode != Opcode::Compute) {
      position = inContext(instruction.origin, [&] { return runOnHost(position); });
    } else if (auto found = dispatcher_.match(position); !found.segment->givesOutputs) {
      position = dispatcher_.runIntoSlots(found, extras.observe);
    } else {
      shapes_ = &found.use->executor->outputShapes();
      last_ = std::move(found);
      return;
    }
  }
  findOutputShapes();
}

void Runner::findOutputShapes() {
  slotShapes_.resize(outline_.outputs.size());
  for (size_t i = 0; i < slotShapes_.size(); ++i) {
    const Declaration& declared = outline_.outputs[i];
    const Content& content = slots_.read(script_.outputs[i]);
    atPort("output", declared, [&] { checkKind(declared, content); });
    const auto* datum = std::get_if<Datum>(&content);
    const auto shape = datum != nullptr ? datum->tensor.shape() : std::span<const int64_t>();
    slotShapes_[i].assign(shape.begin(), shape.end());
  }
  shapes_ = &slotShapes_;
}

void Runner::arrangeOutputs(TensorViews outputs) {
  checkTypes(outputPorts_, outputs, "output", &Declaration::isPlain);
  outputs_ = outputs;
  if (!outline_.states.empty()) {
    arrangedOutputs_.assign(outputs.begin(), outputs.end());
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
    if (workspace_.isLimited()) {
      auto bytes = static_cast<double>(last_.use->executor->arenaBytes());
      for (const TensorView& output : outputs_) bytes += static_cast<double>(output.bytes());
      workspace_.admit(bytes);
    }
    lane.placeOutputs(inputs_, outputs_, places);
    dispatcher_.launch(last_, extras.observe, launches);
    if (launches) lane.sendOut(outputs_, places);
    return;
  }
  for (size_t i = 0; i < outputSlots_.size(); ++i) {
    if (!outputPorts_[i].isPlain() && extras.receive)
      extras.receive(i, slots_.read(outputSlots_[i]));
  }
  if (!launches) return;
  RecycledList<std::byte*> places(outputs_.size());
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
  const Recycler::InUse recycling(workspace_.recycler());
  const auto tidy = [&] {
    slots_.clear();
    workspace_.forgetStrings();
    last_ = {};
  };
  try {
    dispatcher_.dropStale();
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

void Runner::runToEnd(TensorViews inputs, TensorViews outputs, const RunExtras& extras) {
  start(inputs, outputs, extras);
  if (last_.use != nullptr && last_.segment->graph->traits().lengthens &&
      !outline_.device->usesHostMemory())
    last_.use->executor->anticipate(inputs_, outputs_);
  if (const std::string fault = flights_.complete(); !fault.empty()) invalidInput("{}", fault);
}

void Runner::renewStates(bool hasEnded) {
  if (outline_.states.empty()) return;
  if (states_.needsPlacer(hasEnded))
    dispatcher_.launchPlacer(last_, states_.placerInputs(), states_.placerOutputs());
  states_.advance();
}

void Runner::run(TensorViews inputs, TensorViews outputs, const RunExtras& extras) {
  carryOut(Manner::Awaited, [&] {
    runToEnd(inputs, outputs, extras);
    renewStates(true);
  });
}

uint64_t Runner::submit(TensorViews inputs, TensorViews outputs, const RunExtras& extras) {
  carryOut(Manner::Submitted, [&] {
    start(inputs, outputs, extras);
    renewStates(false);
  });
  return flights_.submitted();
}

void Runner::checkNotPageable(TensorViews inputs, TensorViews outputs) const {
  const Device& device = *outline_.device;
  const auto isPageable = [](const TensorView& it) { return !it.onDevice && !it.pinned; };
  if (device.usesHostMemory()) return;
  if (std::ranges::any_of(inputs, isPageable) || std::ranges::any_of(outputs, isPageable))
    invalidInput("these tensors must be on {} or pinned; run and submit take any", device.name());
}

void Runner::enqueue(TensorViews inputs, TensorViews outputs, ForeignStream stream,
                     const RunExtras& extras) {
  const auto work = [&] {
    start(inputs, outputs, extras);
    renewStates(false);
  };
  carryOut(Manner::Enqueued, [&] {
    checkNotPageable(inputs, outputs);
    flights_.queue().divert(stream, std::cref(work));
  });
  flights_.enqueued();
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
  carryOut(Manner::Awaited, [&] { runToEnd(inputs, outputs, extras); });
}

double Runner::time(TensorViews inputs, TensorViews outputs, int runs, const RunExtras& extras) {
  double seconds = 0;
  carryOut(Manner::Awaited, [&] {
    if (script_.isOneGraph) checkNotPageable(inputs, outputs);
    follow(inputs, extras);
    deliver(outputs, extras, false);
    seconds = flights_.queue().time([&] {
      for (int run = 0; run < runs; ++run) start(inputs, outputs, extras);
    });
    if (const std::string fault = flights_.complete(); !fault.empty()) invalidInput("{}", fault);
  });
  return seconds;
}

void Runner::release() {
  flights_.release();
  dispatcher_.release();
  workspace_.release();
  states_.release();
}

StateKeeper& Runner::states() {
  flights_.drain();
  return states_;
}

}  // namespace smalti::internal::engine
