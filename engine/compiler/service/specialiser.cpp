#include "engine/compiler/service/specialiser.h"

#include <algorithm>
#include <unordered_map>

#include "engine/runtime/loading/declared_sizes.h"
#include "engine/support/text.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

void applyLimits(Declarations& inputs, const std::string& name, const std::vector<Bounds>& limits) {
  const auto input = std::ranges::find(inputs, name, &Declaration::name);
  if (input == inputs.end()) {
    std::vector<std::string> names;
    for (const Declaration& declared : inputs) names.push_back('"' + declared.name + '"');
    invalidInput("a shape is given for \"{}\", and the model's inputs are {}", name, join(names));
  }
  for (size_t i = 0, rank = mayLackRank(*input) ? limits.size() : 0; i < rank; ++i) {
    input->shape.push_back(symbol(fmt::format("{}[{}]", name, i)));
  }
  if (limits.size() != input->shape.size()) {
    invalidInput("a shape of rank {} is given for input \"{}\", which is {}", limits.size(), name,
                 toString(input->shape));
  }
  for (size_t i = 0; i < limits.size(); ++i) {
    const Expr size = input->shape[i];
    if (size.op() != Op::Symbol) continue;
    const Expr limited =
        limits[i].low == limits[i].high ? Expr(limits[i].low) : symbol(size.name(), limits[i]);
    for (Declaration& other : inputs) std::ranges::replace(other.shape, size, limited);
  }
}

/// What a trace gave; or the complaint of an operator, which may be only about the symbols that it
/// was given. Operators cannot yet say which it is, so a narrower trace must tell.
template <class Made>
using Trial = std::variant<Made, Error>;

template <class Trace>
Trial<std::invoke_result_t<Trace>> tryOut(const Trace& trace) try {
  return trace();
} catch (const Error& error) {
  if (error.kind() == ErrorKind::Internal) throw;
  return error;
}

bool blamesInputs(const Trial<Segment>& trial) {
  const auto* error = std::get_if<Error>(&trial);
  return error == nullptr || error->kind() == ErrorKind::InvalidInput;
}

/// Calls `visit(slot, shape, k, size)` for each dimension of each input of a whole model's segment,
/// with its size in the run.
template <class Visit>
void forEachSize(const Segment& wide, const Operands& operands, const Visit& visit) {
  for (SlotId slot = 0; slot < std::ssize(wide.source.inputs); ++slot) {
    const Shape& shape = wide.source[wide.source.inputs[slot].value].shape;
    const std::span<const int64_t> sizes = operands.viewOf(slot)->shape;
    for (size_t k = 0; k < std::min(shape.size(), sizes.size()); ++k)
      visit(slot, shape, k, sizes[k]);
  }
}

/// Limits for the sizes below the least that `wide` assumed, if the run has one. Beside a KV cache
/// that is declared with 128 positions, operators take the total length to be at least 129. No
/// symbol is ever zero, so an empty dimension is pinned, and the rest stay symbols.
std::optional<Specialisation> belowAssumed(Specialisation limits, const Segment& wide,
                                           const Declarations& inputs, const Operands& operands) {
  bool isBelow = false;
  forEachSize(wide, operands, [&](SlotId slot, const Shape& shape, size_t k, int64_t size) {
    const int64_t least = shape[k].bounds().low;
    if (shape[k].op() != Op::Symbol || size >= least) return;
    const Shape& declared = mayLackRank(inputs[slot]) ? shape : inputs[slot].shape;
    const auto entry =
        limits.shapes.try_emplace(inputs[slot].name, mapped(declared, &Expr::bounds));
    Bounds& limit = entry.first->second[k];
    if (size == 0 ? !admits(declared[k], 0) : size < limit.low) return;
    limit = size == 0 ? Bounds{0, 0} : Bounds{limit.low, std::min(limit.high, least - 1)};
    isBelow = true;
  });
  return isBelow ? std::optional(std::move(limits)) : std::nullopt;
}

/// Limits that say how the run's sizes compare, where `wide` assumed the opposite. Operators take a
/// KV cache to be shorter than the total length, say; one of 128 positions is a fixed buffer for
/// any total up to 128, and one segment serves all of those.
std::optional<Specialisation> withOrderKnown(Specialisation limits, const Segment& wide,
                                             const Declarations& inputs, const Operands& operands) {
  std::unordered_map<Expr, int64_t> actual;
  forEachSize(wide, operands, [&](SlotId, const Shape& shape, size_t k, int64_t size) {
    if (shape[k].op() == Op::Symbol && size > 0) actual[shape[k]] = size;
  });
  for (const auto& [condition, message] : wide.requirements) {
    if (condition.op() != Op::Less) continue;
    const Expr &room = condition.operand(0), &used = condition.operand(1);
    if (!actual.contains(room) || !actual.contains(used) || actual[room] < actual[used]) continue;
    forEachSize(wide, operands, [&](SlotId slot, const Shape& shape, size_t k, int64_t) {
      if (shape[k] != room && shape[k] != used) return;
      const auto entry = limits.shapes.try_emplace(inputs[slot].name, mapped(shape, &Expr::bounds));
      Bounds& limit = entry.first->second[k];
      limit = {shape[k] == room ? actual[room] : limit.low, std::min(limit.high, actual[room])};
    });
    return limits;
  }
  return std::nullopt;
}

}  // namespace

Declarations declarationsOf(const Graph& graph, const std::vector<Port>& ports) {
  Declarations declarations;
  for (const Port& port : ports) {
    declarations.push_back({port.name, graph[port.value].type, graph[port.value].shape});
  }
  return declarations;
}

Declarations limitedInputs(const importers::OnnxModel& model, const Specialisation& limits) {
  Declarations inputs = model.inputs();
  for (const auto& [name, shape] : limits.shapes) applyLimits(inputs, name, shape);
  return inputs;
}

Segment segmentOf(Graph graph) {
  Segment segment{.requirements = graph.requirements, .givesOutputs = true};
  for (const Port& port : graph.inputs) {
    const Value& input = graph[port.value];
    const SlotId slot = segment.inputs.emplace_back(segment.inputs.size());
    segment.operands.push_back(
        {slot, input.type, static_cast<int>(input.shape.size()), false, input.shape});
  }
  segment.source = std::move(graph);
  return segment;
}

Specialiser::Specialiser(importers::OnnxModel model, Specialisation limits)
    : model_(std::move(model)),
      limits_(std::move(limits)),
      inputs_(limitedInputs(model_, limits_)) {
  try {
    script_ = model_.toScript();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Unsupported) refuseUnsupportedNodes();  // Not just the first
    throw;
  }
}

void Specialiser::refuseUnsupportedNodes() const {
  if (const std::vector<std::string> nodes = model_.unsupportedNodes(); !nodes.empty())
    unsupported("{}", join(nodes, "\n"));
}

std::optional<Graph> Specialiser::generalGraph() const {
  if (!script_->isOneGraph) return std::nullopt;
  if (script_->inputsByValue.empty()) {
    Trial<Graph> trial = tryOut([&] { return model_.toGraph(*script_, limits_); });
    if (auto* graph = std::get_if<Graph>(&trial)) return std::move(*graph);
    const Error& error = std::get<Error>(trial);
    if (error.kind() != ErrorKind::Unsupported || !hasFreeDimensions(inputs_)) throw Error(error);
  }
  refuseUnsupportedNodes();
  return std::nullopt;
}

Segment Specialiser::trace(Operands& operands, const Request& request,
                           Generality generality) const {
  if (!script_->isOneGraph) {
    request.experience->beginAttempt(generality);
    return traceSegment(*script_, model_.outputs(), request.position, operands,
                        *request.experience);
  }
  Specialisation wanted = request.limits != nullptr ? *request.limits : limits_;
  for (const SlotId slot : script_->inputsByValue)
    wanted.values[inputs_[slot].name] = lastingCopyOf(operands, slot);
  for (SlotId slot = 0; generality == Generality::Exact && slot < std::ssize(inputs_); ++slot) {
    if (inputs_[slot].isGenerator()) continue;
    std::vector<Bounds>& pinned = wanted.shapes[inputs_[slot].name] = {};
    for (const TensorView input = *operands.viewOf(slot); const int64_t size : input.shape)
      pinned.push_back({size, size});
  }
  if (request.traced != nullptr) *request.traced = wanted.shapes;
  Graph graph = model_.toGraph(*script_, wanted);
  if (request.adapt) request.adapt(graph);
  Segment segment = segmentOf(std::move(graph));
  for (const SlotId slot : script_->inputsByValue) {
    Assumption& operand = segment.operands[slot];
    spell(operands, slot, operand.byValue = true, operand.example);
    operand.pattern.assign(operand.example.begin(), operand.example.end());
  }
  return segment;
}

Graph Specialiser::retrace(int position, const Segment& segment,
                           const decltype(Specialisation::shapes)& traced) const {
  if (!script_->isOneGraph) return retraceSegment(*script_, model_.outputs(), position, segment);
  Specialisation wanted{traced, limits_.values};
  for (const SlotId slot : script_->inputsByValue)
    wanted.values[inputs_[slot].name] = exampleOf(segment.operands[slot]);
  return model_.toGraph(*script_, wanted);
}

Segment Specialiser::specialise(Operands& operands, const Request& request) const {
  using enum Generality;
  const bool isWhole = script_->isOneGraph;
  if (!isWhole) request.experience->beginRun();
  const auto ladder = !isWhole                    ? std::vector{Widest, OnesAndRealsFixed, Exact}
                      : mayPin(inputs_, operands) ? std::vector{Widest, Exact}
                                                  : std::vector{Widest};
  const auto admitting = [&](Trial<Segment>& trial) {
    SymbolValues symbols;
    auto* made = std::get_if<Segment>(&trial);
    return made != nullptr && made->admits(operands, symbols) ? made : nullptr;
  };
  std::vector<Trial<Segment>> trials;
  for (const Generality generality : ladder) {
    Trial<Segment>& trial =
        trials.emplace_back(tryOut([&] { return trace(operands, request, generality); }));
    if (Segment* made = admitting(trial)) return std::move(*made);
    const auto* wide = std::get_if<Segment>(&trial);
    if (!isWhole || generality != Widest || wide == nullptr) continue;
    const Specialisation& limits = request.limits ? *request.limits : limits_;
    std::optional<Specialisation> ordered = belowAssumed(limits, *wide, inputs_, operands);
    if (!ordered) ordered = withOrderKnown(limits, *wide, inputs_, operands);
    if (ordered) {
      const Request narrower{.limits = &*ordered, .adapt = request.adapt, .traced = request.traced};
      Trial<Segment> again = tryOut([&] { return trace(operands, narrower, Widest); });
      if (Segment* made = admitting(again)) return std::move(*made);
    }
  }
  // Of two complaints about a whole model's sizes, the first names the input. Of an empty one, it
  // says only that a symbol is never zero.
  const bool firstIsClearer =
      isWhole && std::ranges::all_of(trials, blamesInputs) &&
      std::ranges::count(operands.firstViews(inputs_.size()), 0, &TensorView::bytes) == 0;
  const Trial<Segment>& telling = firstIsClearer ? trials.front() : trials.back();
  if (const auto* error = std::get_if<Error>(&telling)) throw Error(*error);
  if (isWhole) refuseInputs(std::get<Segment>(telling).source, operands);
  internalError("the segment at instruction {} does not fit the run that made it",
                request.position);
}

}  // namespace smalti::internal::engine
