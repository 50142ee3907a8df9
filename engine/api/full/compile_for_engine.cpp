// What a saved engine gets code for. Its target is absent, so nothing can run there: a model that
// is one graph is only shown its inputs' shapes, and any other is run on the CPU
// (prepare_script.cpp).

#include <algorithm>

#include "engine/api/full/made_up_inputs.h"
#include "engine/runtime/loading/declared_sizes.h"

namespace smalti::detail {
namespace {

using engine::LoadedModel;
using engine::Segment;
using Sample = std::vector<Tensor>;

/// With each state in the type that a session keeps it in.
std::vector<ops::Tensor> asKept(const LoadedModel& model, std::vector<ops::Tensor> inputs) {
  for (const engine::StateBinding& state : model.outline().states)
    inputs[state.input] = {state.type, inputs[state.input].shape(), nullptr};
  return inputs;
}

void prepareFor(const LoadedModel& model, const std::vector<ops::Tensor>& given) {
  const std::vector<ops::Tensor> inputs = asKept(model, given);
  engine::HostOperands operands(inputs);
  const std::shared_ptr<const Segment> segment = model.segmentFor(0, operands);
  ops::SymbolValues sizes;
  SMALTI_CHECK(segment->admits(operands, sizes));
  engine::loadedGraphOf(*segment->graph).prepareAround(sizes);
}

/// Small sizes that the graph takes, the largest first. A KV cache is empty in some.
std::vector<ops::SymbolValues> smallSizesOf(const ops::Graph& graph,
                                            const engine::StateBindings& states) {
  constexpr int64_t spread = 4;  // Two new tokens after two cached ones
  constexpr size_t mostTried = 100'000;
  std::vector<ops::SymbolValues> all(1);
  for (const ops::Expr& symbol : engine::symbolsOf(graph)) {
    const auto [low, high] = symbol.bounds();
    const bool grows = std::ranges::any_of(states, [&](const engine::StateBinding& it) {
      return it.grows && graph[graph.inputs[it.input].value].shape[*it.grows] == symbol;
    });
    std::vector<int64_t> sizes;
    if (grows) {
      sizes = {std::min(low + 1, high), 0};
    } else {
      for (int64_t size = std::min(low + spread - 1, high); size >= low; --size)
        sizes.push_back(size);
    }
    if (all.size() * sizes.size() > mostTried) sizes.resize(1);
    for (const ops::SymbolValues& known : std::exchange(all, {})) {
      for (const int64_t size : sizes) all.emplace_back(known)[symbol.name()] = size;
    }
  }
  std::erase_if(all,
                [&](const auto& sizes) { return !engine::allHold(graph.requirements, sizes); });
  return all;
}

/// One run of each kind that pinDecode tells apart.
void prepareDecoder(const LoadedModel& model, const ops::Graph& graph, const Options& options) {
  const engine::ModelOutline& outline = model.outline();
  std::vector<engine::ShapeLimits> met;
  MadeUpTrials trials;
  for (const ops::SymbolValues& sizes : smallSizesOf(graph, outline.states)) {
    const auto inputs = ops::mapped(graph.inputs, [&](const ops::Port& port) {
      const ops::Value& input = graph[port.value];
      return ops::Tensor(input.type, ops::evaluate(input.shape, sizes), nullptr);
    });
    engine::ShapeLimits pins = model.record().limits;
    engine::pinDecode(pins, outline.inputs, outline.states,
                      engine::HostOperands(inputs).firstViews(inputs.size()));
    if (std::ranges::count(met, pins) > 0) continue;
    met.push_back(std::move(pins));
    trials.attempt([&] { prepareFor(model, inputs); });
  }
  trials.report(options);
}

/// Whether a dimension is only ever an input's first.
bool isBatch(const std::string& name, const importers::Declarations& inputs) {
  const auto isIt = [&](const ops::Expr& it) {
    return it.op() == ops::Op::Symbol && it.name() == name;
  };
  return std::ranges::all_of(inputs, [&](const importers::Declaration& it) {
    return it.shape.empty() || std::none_of(it.shape.begin() + 1, it.shape.end(), isIt);
  });
}

/// Where nothing says what sizes will come: some usual ones, each with the larger bucket that
/// prepareAround adds.
void prepareUsualSizes(const LoadedModel& model, const engine::LoadedGraph& code,
                       const Options& options) {
  constexpr int64_t lastBatch = 64, lastLength = 1024;
  const ops::Exprs symbols = engine::symbolsOf(code.graph());
  const auto isLength = [&](const ops::Expr& it) {
    return !isBatch(it.name(), model.outline().inputs);
  };
  MadeUpTrials trials;
  const auto prepare = [&](int64_t batch, int64_t length) {
    ops::SymbolValues sizes;
    for (const ops::Expr& symbol : symbols) {
      const auto [low, high] = symbol.bounds();
      // The last of each stands for the caller's limit, if there is one.
      const bool isLast = isLength(symbol) ? length >= lastLength : batch == lastBatch;
      sizes[symbol.name()] = isLast && high < ops::Bounds::unbounded
                                 ? high
                                 : std::clamp(isLength(symbol) ? length : batch, low, high);
    }
    trials.attempt([&] { code.prepareAround(sizes); });
  };
  for (const int64_t batch : std::initializer_list<int64_t>{1, 4, 16, lastBatch}) {
    for (const int64_t length : std::initializer_list<int64_t>{16, 64, 128, 256, lastLength})
      prepare(batch, length);
  }
  // A single length may be that of a sound.
  if (std::ranges::count_if(symbols, isLength) == 1) prepare(1, 1 << 18);
  trials.report(options);
}

/// A graph may assume that a size is not 1, where that would be squeezed or broadcast. Such sizes
/// get code of their own if they are few, and otherwise a warning.
void prepareOnes(const LoadedModel& model, const engine::Specialiser& specialiser,
                 const Options& options) {
  constexpr int64_t mostOwn = 16, usualSize = 64;
  const importers::Declarations& ports = model.outline().inputs;
  const auto inputsAt = [&](const ops::SymbolValues& sizes) {
    return ops::mapped(ports, [&](const importers::Declaration& it) {
      return ops::Tensor(it.type, ops::evaluate(it.shape, sizes), nullptr);
    });
  };
  const auto needsOwnCode = [&](const ops::SymbolValues& sizes) {
    const std::vector<ops::Tensor> inputs = asKept(model, inputsAt(sizes));
    engine::HostOperands operands(inputs);
    if (ops::SymbolValues bound; model.general()->admits(operands, bound)) return false;
    return engine::obstacleTo([&] { specialiser.specialise(operands, {}); }).empty();
  };
  std::map<std::string, std::pair<ops::Bounds, std::string>> symbols;  // With an input of each
  for (const importers::Declaration& port : ports) {
    for (const ops::Expr& size : port.shape) {
      if (size.op() == ops::Op::Symbol) symbols.try_emplace(size.name(), size.bounds(), port.name);
    }
  }
  for (const auto& [one, about] : symbols) {
    ops::SymbolValues usual;
    std::vector<ops::SymbolValues> all(1);
    for (const auto& [name, other] : symbols) {
      const auto [low, high] = name == one ? ops::Bounds{1, 1} : other.first;
      usual[name] = std::clamp(usualSize, low, high);
      if (high - low >= mostOwn || std::ssize(all) * (high - low + 1) > mostOwn) all.clear();
      for (const ops::SymbolValues& known : std::exchange(all, {})) {
        for (int64_t size = low; size <= high; ++size) all.emplace_back(known)[name] = size;
      }
    }
    if (about.first.low > 1 || !needsOwnCode(usual)) continue;
    for (const ops::SymbolValues& sizes : all) {
      if (needsOwnCode(sizes)) prepareFor(model, inputsAt(sizes));
    }
    // Nobody means an image of one line unless they say so.
    const bool isMeant = about.first.high < ops::Bounds::unbounded || isBatch(one, ports);
    if (!all.empty() || !isMeant) continue;
    settingsOf(options).warn(
        fmt::format("where dimension \"{}\" of input \"{}\" is 1, the model may squeeze or "
                    "broadcast it, and no "
                    "code is saved for that: pin it with --shape, or give such --samples",
                    one, about.second));
  }
}

void prepareGraph(const LoadedModel& model, const engine::Source& source, const Options& options) {
  model.rowsAreIndependent();  // Saves the verdict
  const engine::Specialiser specialiser(source.model, source.limits);
  forEachSample(options, "compiling for the samples",
                [&](const Sample& it) { prepareFor(model, referenceInputs(specialiser, it)); });
  const bool hasSamples = !options.samples.empty();
  if (const auto& general = model.general()) {
    const engine::LoadedGraph& code = engine::loadedGraphOf(*general->graph);
    if (hasSamples) return;
    const bool isBounded = std::ranges::all_of(toPublic(model.outline().inputs), isLimited);
    isBounded ? code.prepareAround({}) : prepareUsualSizes(model, code, options);
    prepareOnes(model, specialiser, options);
  } else if (const std::optional<ops::Graph> graph = specialiser.generalGraph()) {
    prepareDecoder(model, *graph, options);
  } else if (!hasSamples) {
    if (const auto& byValue = model.record().inputsByValue; !byValue.empty())
      requireValue(model, byValue.front());
    const auto free = std::ranges::find_if(
        model.outline().inputs, [](const auto& it) { return engine::hasFreeDimensions({it}); });
    ops::invalidInput(
        "no code can be saved, since it depends on the exact shape of input \"{}\": give one size "
        "for each dimension with --shape, or give --samples",
        free->name);
  }
}

}  // namespace

void compileForEngine(engine::Source source, const Options& options) {
  const auto model =
      engine::loadModel(source.model, source.limits, source.device, source.settings, source.state);
  if (model->record().isClosed) return;
  if (model->outline().script->isOneGraph) {
    prepareGraph(*model, source, options);
  } else {
    prepareScript(*model, std::move(source), options);
  }
}

}  // namespace smalti::detail
