// What a saved engine gets code for. Its target is absent, so nothing can run there: a model that
// is one graph is only shown its inputs' shapes, and any other is run on the CPU.

#include <algorithm>
#include <random>

#include "engine/api/common/session_state.h"
#include "engine/api/full/compiling.h"
#include "engine/runtime/loading/declared_sizes.h"

namespace smalti::detail {
namespace {

using engine::LoadedModel;
using engine::Segment;
using Sample = std::vector<Tensor>;

bool isLimited(const Port& port) {
  return port.ranked && !port.sequence && !port.optional &&
         std::ranges::none_of(port.shape,
                              [](auto& it) { return it.sizes.high == Range::unlimited; });
}

[[noreturn]] void requireValue(const LoadedModel& model, engine::SlotId input) {
  ops::invalidInput(
      "no code can be saved, since the value of input \"{}\" decides a shape or a branch: give it "
      "with --pin, or give --samples",
      model.outline().inputs[input].name);
}

/// Throws unless made-up inputs can stand for the real ones of a model that is not one graph.
void checkCanMakeUp(const LoadedModel& model) {
  const engine::ModelOutline& outline = model.outline();
  for (engine::SlotId slot = 0; const Port& port : toPublic(outline.inputs)) {
    if (!isLimited(port)) {
      ops::invalidInput(
          "no code can be saved, since it depends on the shape of input \"{}\": give {}--samples",
          port.name, port.sequence || port.optional ? "" : "its sizes with --shape, or give ");
    }
    const ops::ElementType type = outline.inputs[slot].type;
    if (outline.script->slots[slot].holdsSizes && (ops::isSigned(type) || ops::isUnsigned(type)))
      requireValue(model, slot);
    ++slot;
  }
}

/// A failure on inputs that the user did not give says nothing against the model, unless all fail.
class MadeUpTrials {
 public:
  void attempt(const std::function<void()>& work) try {
    work();
    hasSucceeded_ = true;
  } catch (const ops::Error& error) {
    if (error.kind() == ops::ErrorKind::Internal) throw;
    failure_ = error.what();
  } catch (const engine::Stopped& stop) {
    failure_ = stop.what();
  }

  void report(const Options& options) const {
    if (failure_.empty()) return;
    const std::string text =
        fmt::format("give --samples, since {} be saved from made-up inputs: {}",
                    hasSucceeded_ ? "some code could not" : "no code can", failure_);
    if (!hasSucceeded_) ops::invalidInput("{}", text);
    settingsOf(options).warn(text);
  }

 private:
  bool hasSucceeded_ = false;
  std::string failure_;
};

// Models that are one graph

void prepareFor(const LoadedModel& model, std::vector<ops::Tensor> inputs) {
  for (const engine::StateBinding& state : model.outline().states)
    inputs[state.input] = {state.type, inputs[state.input].shape(), nullptr};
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

/// Where nothing says what sizes will come: some usual ones, each with the larger bucket that
/// prepareAround adds. A dimension that is only ever an input's first counts as a batch.
void prepareUsualSizes(const engine::LoadedGraph& code, const Options& options) {
  const ops::Graph& graph = code.graph();
  const auto isBatch = [&](const ops::Expr& symbol) {
    return std::ranges::all_of(graph.inputs, [&](const ops::Port& port) {
      const ops::Shape& shape = graph[port.value].shape;
      return shape.empty() || std::count(shape.begin() + 1, shape.end(), symbol) == 0;
    });
  };
  MadeUpTrials trials;
  for (const int64_t batch : {1, 4, 16, 64}) {
    for (const int64_t length : {16, 64, 128, 256, 1024}) {
      ops::SymbolValues sizes;
      for (const ops::Expr& symbol : engine::symbolsOf(graph)) {
        const auto [low, high] = symbol.bounds();
        // The last of each stands for the caller's limit, if there is one.
        const bool isLast = isBatch(symbol) ? batch == 64 : length == 1024;
        sizes[symbol.name()] = isLast && high < ops::Bounds::unbounded
                                   ? high
                                   : std::clamp(isBatch(symbol) ? batch : length, low, high);
      }
      trials.attempt([&] { code.prepareAround(sizes); });
    }
  }
  trials.report(options);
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
    isBounded ? code.prepareAround({}) : prepareUsualSizes(code, options);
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

// The rest

/// The CPU's model, which asks the target's for whatever it is asked. The two have met the same
/// runs, and so trace the same segments.
class Mirror final : public engine::ModelCode {
 public:
  Mirror(const LoadedModel& cpu, const LoadedModel& target) : cpu_(cpu), target_(target) {}

  const engine::ModelOutline& outline() const override { return cpu_.outline(); }
  std::shared_ptr<const Segment> segmentFor(int position,
                                            engine::Operands& operands) const override {
    std::shared_ptr<const Segment> segment = cpu_.segmentFor(position, operands);
    twins_[segment.get()] = target_.segmentFor(position, operands);
    return segment;
  }
  const engine::Content& constant(engine::SlotId slot) const override {
    target_.constant(slot);
    return cpu_.constant(slot);
  }

  const Segment& twinOf(const Segment& segment) const { return *twins_.at(&segment); }

 private:
  const LoadedModel &cpu_, &target_;
  mutable std::map<const Segment*, std::shared_ptr<const Segment>> twins_;
};

/// Inputs within the ranges. A trace takes sizes that have always been equal to be one, so these
/// differ where they can. Zeros find nothing in a search, and the other values find something.
std::vector<Sample> madeUpSamples(const std::vector<Port>& ports) {
  std::vector<Sample> samples;
  for (const int64_t spacing : {1, 0, -1}) {
    for (const bool isZero : {false, true}) {
      std::map<std::string, int64_t> sizes;
      const auto sizeOf = [&](const Dimension& it) {
        const auto [low, high] = it.sizes;
        const int64_t size = spacing < 0 ? low : std::max(low, high - spacing * std::ssize(sizes));
        return it.name.empty() ? low : sizes.emplace(it.name, size).first->second;
      };
      Sample& sample = samples.emplace_back();
      for (const Port& port : ports) {
        Tensor& tensor = sample.emplace_back(port.type, ops::mapped(port.shape, sizeOf));
        if (isZero || port.type == ElementType::String) continue;
        std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): a build is repeatable
        const bool isReal = ops::isFloat(toEngine(port.type));
        for (int64_t i = 0; i < tensor.elements(); ++i)
          tensor.set(i, isReal ? std::generate_canonical<float, 24>(random) : 1);
      }
    }
  }
  return samples;
}

void prepareScript(const LoadedModel& target, engine::Source source, const Options& options) {
  if (options.samples.empty()) checkCanMakeUp(target);
  source.model.digest.clear();
  // On made-up inputs, a loop may never end.
  constexpr std::chrono::minutes patience{2};
  constexpr int64_t mostMadeUpBytes = int64_t{4} << 30;
  const engine::Settings settings{.mostRunBytes =
                                      options.samples.empty() ? mostMadeUpBytes : INT64_MAX};
  const Model cpu = compile({std::move(source.model), source.limits, settings,
                             engine::openDevice("cpu", options.threads)},
                            {.device = "cpu"});
  const auto mirror = std::make_shared<Mirror>(*Access::stateOf(cpu).compiled, target);
  Session session(cpu);
  Access::replaceCode(session, mirror);
  const auto observe = [&](const Segment& segment, engine::Executor& executor, auto, auto) {
    engine::loadedGraphOf(*mirror->twinOf(segment).graph).prepareAround(executor.symbols());
  };
  const auto run = [&](const Sample& sample) {
    Access::stateOf(session).runForNew<Value>({sample.begin(), sample.end()}, observe);
  };
  // Twice, since a later sample may replace the segment of an earlier one with a more general one.
  for (int round = 0; round < 2; ++round) forEachSample(options, "compiling for the samples", run);
  if (!options.samples.empty()) return;
  const RunOptions limit{.deadline = std::chrono::steady_clock::now() + patience};
  const std::vector<Sample> samples = madeUpSamples(cpu.inputs());
  const engine::StopCheck stop = obey(limit);
  MadeUpTrials trials;
  for (int round = 0; round < 2; ++round) {
    for (const Sample& sample : samples) trials.attempt([&] { run(sample); });
  }
  trials.report(options);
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
