#include <algorithm>

#include "engine/api/bridge.h"
#include "engine/compiler/saved/save_engine.h"
#include "engine/compiler/service/make_loader.h"
#include "engine/tools/tools.h"
#include "importers/onnx/model/overrides.h"
#include "ops/support/fork.h"

#include "smalti/overrides.h"

namespace smalti {

using namespace detail;

namespace {

/// Throws for an option that the engine would not keep. `hasGpu` is about its targets.
void checkSavable(const Options& options, bool hasGpu) {
  const Options usual;
  const std::pair<const char*, bool> unsaved[] = {
      {"streams", options.streams != usual.streams},
      {"stepByStep", options.stepByStep},
      {"mostRunBytes", options.mostRunBytes != usual.mostRunBytes},
      {"compileInBackground", options.compileInBackground}};
  for (const auto& [name, given] : unsaved) {
    if (given) ops::unsupported("an engine does not keep Options::{}; give it when loading", name);
  }
  const bool narrows =
      options.precision != usual.precision && options.precision != Precision::Float32;
  if (narrows && !hasGpu && options.onWarning) {
    options.onWarning(
        "no target is a GPU, so the saved code is float32; for bf16 on a CPU, give it when "
        "loading");
  }
}

/// Parsing copies all that it keeps, and writes nothing.
importers::FileBytes asFile(std::span<const std::byte> onnx) {
  return {{engine::Memory(), const_cast<std::byte*>(onnx.data())}, onnx.size()};
}

/// `file` is a path or a FileBytes.
Model loadOverridden(const auto& file, const Overrides& given, const Options& options) {
  importers::Overrides overrides{.externalFolder = given.externalFolder,
                                 .sizesByDenotation = given.sizesByDenotation};
  for (const auto& [name, tensor] : given.initializers)
    overrides.initializers[name] = hostTensorOf(tensor);
  for (const auto& [name, bytes] : given.externalFiles)
    overrides.externalFiles[name] = {reinterpret_cast<const char*>(bytes.data()), bytes.size()};

  auto [model, absent] = importers::overridden(file, overrides);
  for (const std::string& name : absent) {
    if (!given.shared.contains(name))
      ops::invalidInput("the model has no initializer \"{}\"", name);
  }
  if (!absent.empty() && options.onWarning) {
    options.onWarning(fmt::format("the model lacks {} of the given initializers, such as \"{}\"",
                                  absent.size(), *absent.begin()));
  }
  return Access::compile(
      {std::move(model), limitsOf(options), settingsOf(options), deviceOf(options)}, options);
}

}  // namespace

Model::Model(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Model Access::compile(engine::Source source, const Options& options, bool mayCompileAhead) {
  source.tensorFloat32 |= options.precision == Precision::TensorFloat32;
  widen(source, options);
  const std::string reason =
      options.device == "auto" ? engine::settleDevice(source, options.threads) : "it was asked for";
  engine::warnOfMissingCode(source);
  auto [producer, graphName, domain, description, version, properties] = engine::metadataOf(source);
  const std::shared_ptr<Model::State> state(new Model::State{
      source.device->bytesInUse(),
      engine::loadModel(std::exchange(source.model, {}), source.limits, source.device,
                        source.settings, options.state, mayCompileAhead)});
  engine::finishReading(source);
  state->deviceReason = reason;
  const engine::ModelOutline& outline = state->compiled->outline();
  const std::vector<Port> inputs = toPublic(outline.inputs);
  state->inputs = withoutStates(inputs, outline.states, &engine::StateBinding::input);
  state->outputs =
      withoutStates(toPublic(outline.outputs), outline.states, &engine::StateBinding::output);
  for (const engine::StateBinding& binding : outline.states) {
    Port& port = state->states.emplace_back(inputs[binding.input]);
    if (binding.grows) port.shape[*binding.grows].sizes.low = 0;
  }
  state->metadata = {producer, graphName, domain, description, version, properties};
  return Model(state);
}

Model Model::load(const std::filesystem::path& path, const Options& options) try {
  const ops::ForkDelay delay;
  // The options first: what is wrong with them is not the file's fault.
  limitsOf(options);  // Only to check them
  auto device = deviceOf(options);
  engine::checkSettings(settingsOf(options), device->target());
  try {
    engine::Source source = sourceOf(path, options, std::move(device));
    Options completed = options;
    if (options.state.empty()) completed.state = source.state;
    return Access::compile(std::move(source), completed);
  } catch (...) {
    rethrowPublicly(path);
  }
} catch (...) {
  rethrowPublicly();
}

Model Model::fromBytes(std::span<const std::byte> onnx, const Options& options) try {
  const ops::ForkDelay delay;
  return Access::compile({importers::OnnxModel::fromFiles({{"", asFile(onnx)}}, ""),
                          limitsOf(options), settingsOf(options), deviceOf(options)},
                         options);
} catch (...) {
  rethrowPublicly();
}

Model loadWithOverrides(const std::filesystem::path& path, const Overrides& overrides,
                        const Options& options) try {
  if (engine::hasEnding(path.native(), ".smalti"))
    ops::unsupported(
        "a saved engine's weights and sizes cannot be overridden; load the ONNX model");
  return loadOverridden(path, overrides, options);
} catch (...) {
  rethrowPublicly(path);
}

Model loadWithOverrides(std::span<const std::byte> onnx, const Overrides& overrides,
                        const Options& options) try {
  return loadOverridden(asFile(onnx), overrides, options);
} catch (...) {
  rethrowPublicly();
}

void detail::writeEngine(const std::filesystem::path& engine, const Options& options,
                         const BuildOptions& build,
                         const std::function<engine::Source()>& makeSource) {
  std::vector<std::string> targets = build.targets;
  std::shared_ptr<const engine::Device> native;
  bool hasGpu = false;
  for (std::string& name : targets) {
    if (name == "native") native = deviceOf(options);
    const bool isGpu = (name == "native" ? native->target() : engine::targetNamed(name)).isGpu();
    hasGpu |= isGpu;
    if (!isGpu && name != "native" && options.threads != 0 && name.find(':') == name.npos)
      name += fmt::format(":{}", options.threads);
  }
  checkSavable(options, hasGpu);

  engine::Source source = makeSource();
  source.device = std::move(native);
  if (!options.state.empty()) source.state = options.state;
  for (const auto& [name, text] : build.notes) source.notes[name] = text;
  if (build.generator) source.generator = textsOf(*build.generator);
  const auto compile = source.generator.empty() ? compileForEngine : compileGeneratorForEngine;
  const ops::ForkDelay delay;
  engine::saveEngine(source, targets, build.packWeights, engine,
                     [&](engine::Source own) { compile(std::move(own), options); });
}

void buildEngine(const std::filesystem::path& model, const std::filesystem::path& engine,
                 const Options& options, const BuildOptions& build) try {
  const ops::ForkDelay delay;
  writeEngine(engine, options, build, [&] {
    engine::Source source = sourceOf(model, options);
    widen(source, options);
    return source;
  });
} catch (...) {
  rethrowPublicly(model);
}

std::map<std::string, std::string> readEngineNotes(const std::filesystem::path& path) try {
  return engine::notesOf(path);
} catch (...) {
  rethrowPublicly(path);
}

const std::vector<Port>& Model::inputs() const { return state_->inputs; }
const std::vector<Port>& Model::outputs() const { return state_->outputs; }
const std::vector<Port>& Model::states() const { return state_->states; }
std::string Model::device() const { return state_->device().name(); }
const Metadata& Model::metadata() const { return state_->metadata; }

bool Model::rowsAreIndependent() const try {
  if (!states().empty()) return false;
  std::optional<ops::Graph> graph = state_->compiled->symbolicGraph();
  return graph && engine::proveRowsIndependent(std::move(*graph));
} catch (...) {
  rethrowPublicly();
}

void Model::awaitCompilation() const { state_->compiled->awaitCompilation(); }

bool isPlannedByRuns(const Model& model) {
  const engine::ModelRecord& record = Access::stateOf(model).compiled->record();
  return !record.script.empty() || !record.inputsByValue.empty();
}

std::string deviceReason(const Model& model) { return Access::stateOf(model).deviceReason; }

Tensor Model::allocate(ElementType type, Shape shape, Location location) const {
  return Device(*this).allocate(type, std::move(shape), location);
}

void Model::copy(const Tensor& from, const Tensor& to) const { Device(*this).copy(from, to); }

}  // namespace smalti
