#include "engine/api/common/bridge.h"
#include "engine/support/build_digest.h"
#include "ops/support/fork.h"
#include "ops/support/log.h"

#include "smalti/version.h"

namespace smalti {

using namespace detail;

namespace {

using engine::saved::Reader;

/// An engine is read where it is, and an ONNX model is copied as it is parsed.
Model loadBytes(importers::FileBytes bytes, const Options& options, bool borrows) try {
  const ops::ForkDelay delay;
  const ops::ThreadLimit limit(options.threads);
  if (!engine::saved::startsEngine(bytes.text())) return loadOnnx(bytes, options);
  if (!borrows) bytes = importers::copyOf(bytes.text());
  return loadEngine(std::make_shared<Reader>(engine::saved::inMemory(bytes), ""), options);
} catch (...) {
  rethrowPublicly();
}

}  // namespace

std::string_view version() { return engine::releaseName(); }

Model::Model(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Model Access::make(const engine::Setup& setup, const importers::Metadata& metadata,
                   std::string deviceReason,
                   const std::function<std::shared_ptr<const engine::LoadedModel>()>& load) {
  ops::logInfo("the model runs on {}: {}", setup.device->name(), deviceReason);
  const std::shared_ptr<Model::State> state(new Model::State{setup.device->bytesInUse(), load()});
  const engine::ModelOutline& outline = state->compiled->outline();
  const std::vector<Port> inputs = toPublic(outline.inputs);
  state->inputs = withoutStates(inputs, outline.states, &engine::StateBinding::input);
  state->outputs =
      withoutStates(toPublic(outline.outputs), outline.states, &engine::StateBinding::output);
  for (const engine::StateBinding& binding : outline.states) {
    Port& port = state->states.emplace_back(inputs[binding.input]);
    if (binding.grows) port.shape[*binding.grows].sizes.low = 0;
  }
  state->metadata = toPublic(metadata);
  state->notes = setup.notes;
  state->deviceReason = std::move(deviceReason);
  return Model(state);
}

Model Model::load(const std::filesystem::path& path, const Options& options) try {
  const ops::ForkDelay delay;
  const ops::ThreadLimit limit(options.threads);
  return engine::saved::isEngine(path) ? loadEngine(std::make_shared<Reader>(path), options)
                                       : loadOnnx(path, options);
} catch (...) {
  rethrowPublicly(path);
}

Model Model::fromBytes(std::span<const std::byte> bytes, const Options& options) {
  return loadBytes(asFile(bytes), options, false);
}

Model Model::borrow(std::span<const std::byte> bytes, const Options& options) {
  return loadBytes(asFile(bytes), options, true);
}

std::optional<EngineInfo> readEngineInfo(const std::filesystem::path& path) try {
  if (!engine::saved::isEngine(path)) return std::nullopt;
  const Reader file(path);
  const engine::saved::Manifest& manifest = file.manifest();
  EngineInfo info{.format = file.format(),
                  .version = manifest.release,
                  .isOfThisBuild = engine::isOfThisBuild(manifest),
                  .precision = manifest.precision,
                  .state = manifest.states,
                  .pins = manifest.pins,
                  .notes = manifest.notes,
                  .generator = manifest.generator,
                  .isCompact = manifest.isCompact};
  for (const engine::saved::Target& target : manifest.targets)
    info.targets.push_back({target.name, target.summary});
  for (const auto& [input, limits] : engine::shapesOf(manifest)) {
    info.shapes[input] = ops::mapped(limits, [](const ops::Bounds& it) {
      return Range(it.low, it.high < ops::Bounds::unbounded ? it.high : Range::unlimited);
    });
  }
  return info;
} catch (...) {
  rethrowPublicly(path);
}

std::map<std::string, std::string> readEngineNotes(const std::filesystem::path& path) {
  return readEngineInfo(path).value_or(EngineInfo()).notes;
}

const std::vector<Port>& Model::inputs() const { return state_->inputs; }
const std::vector<Port>& Model::outputs() const { return state_->outputs; }
const std::vector<Port>& Model::states() const { return state_->states; }
std::string Model::device() const { return state_->device().name(); }
const Metadata& Model::metadata() const { return state_->metadata; }
const std::map<std::string, std::string>& Model::notes() const { return state_->notes; }

bool Model::rowsAreIndependent() const try {
  const ops::ThreadLimit limit(state_->threads);
  return state_->compiled->rowsAreIndependent();
} catch (...) {
  rethrowPublicly();
}

void Model::awaitCompilation() const { state_->compiled->awaitCompilation(); }

Tensor Model::allocate(ElementType type, Shape shape, Location location) const {
  return Device(*this).allocate(type, std::move(shape), location);
}

void Model::copy(const Tensor& from, const Tensor& to) const { Device(*this).copy(from, to); }

}  // namespace smalti
