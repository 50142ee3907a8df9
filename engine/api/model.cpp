#include <algorithm>

#include "engine/api/bridge.h"

namespace smalti {

using namespace detail;

Model::Model(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Model Model::load(const std::filesystem::path& path, const Options& options) try {
  // The options first: what is wrong with them is not the file's fault.
  engine::Settings settings = settingsOf(options);
  const importers::Specialisation limits = limitsOf(options);
  auto device = engine::openDevice(options.device, options.threads);
  engine::checkSettings(settings, device->target());
  try {
    engine::Source source = engine::openSource(path, limits, std::move(settings), device);
    device.reset();
    const std::string reason = options.device == "auto"
                                   ? engine::settleDevice(source, options.threads)
                                   : "it was asked for";
    const std::shared_ptr<State> state(
        new State{source.device->bytesInUse(),
                  {std::move(source.model), source.limits, source.device, source.settings}});
    state->deviceReason = reason;
    state->inputs = toPublic(state->compiled.inputs());
    state->outputs = toPublic(state->compiled.outputs());
    return Model(state);
  } catch (...) {
    rethrowPublicly(path);
  }
} catch (...) {
  rethrowPublicly();
}

void buildEngine(const std::filesystem::path& model, const std::filesystem::path& engine,
                 const Options& options, const BuildOptions& build) try {
  engine::Source source = engine::openSource(model, limitsOf(options), settingsOf(options));
  if (std::count(build.targets.begin(), build.targets.end(), "native") > 0) {
    source.device = engine::openDevice(options.device, options.threads);
  }
  engine::saveEngine(source, build.targets, build.packWeights, engine);
} catch (...) {
  rethrowPublicly(model);
}

const std::vector<Port>& Model::inputs() const { return state_->inputs; }
const std::vector<Port>& Model::outputs() const { return state_->outputs; }
std::string Model::device() const { return state_->compiled.device()->name(); }

std::string deviceReason(const Model& model) { return Access::stateOf(model).deviceReason; }

Tensor Model::allocate(ElementType type, Shape shape, Location location) const try {
  const engine::Device& device = *state_->compiled.device();
  if (device.usesHostMemory()) location = Location::Host;
  const int64_t bytes = ops::Tensor(toEngine(type), shape, nullptr).bytes();
  const auto kind =
      location == Location::Pinned ? engine::MemoryKind::Pinned : engine::MemoryKind::Device;
  const engine::Memory memory =
      location == Location::Host ? engine::allocateHost(bytes) : device.allocate(bytes, kind);
  return Access::wrap({toEngine(type), std::move(shape), memory}, location);
} catch (...) {
  rethrowPublicly();
}

void Model::copy(const Tensor& from, const Tensor& to) const try {
  if (from.type() != to.type() || from.shape() != to.shape()) {
    ops::invalidInput("cannot copy {}{} to {}{}", nameOf(from.type()), engine::listOf(from.shape()),
                      nameOf(to.type()), engine::listOf(to.shape()));
  }
  const engine::Device& device = *state_->compiled.device();
  device.copy(viewOf(to, device).data, viewOf(from, device).data, from.bytes());
} catch (...) {
  rethrowPublicly();
}

}  // namespace smalti
