#pragma once

// Between the public API's types and the engine's.

#include "engine/api/namespaces.h"
#include "engine/compiler/saved/saved_engine.h"
#include "engine/compiler/service/model_compiler.h"
#include "engine/devices/cpu/host_device.h"
#include "engine/devices/open_device.h"
#include "engine/runtime/runner/runner.h"
#include "engine/support/stop.h"
#include "engine/support/text.h"
#include "engine/tools/tools.h"
#include "ops/library/tensors/random.h"
#include "ops/support/cores.h"
#include "ops/support/error.h"
#include "ops/support/parallel.h"

#include "smalti/error.h"
#include "smalti/saved.h"
#include "smalti/tools.h"

namespace smalti {

struct Tensor::State {
  ops::Tensor tensor;  ///< Its data may be a device's
  Location location = Location::Host;
  std::optional<std::vector<std::string>> strings;  ///< With these, `tensor` is only a shape
  std::shared_ptr<const engine::Device> device;     ///< Set if Device::allocate took it from a GPU
};

struct Device::State {
  std::shared_ptr<const engine::Device> device;
};

struct Model::State {
  std::optional<int64_t> deviceBytesBefore;
  std::shared_ptr<const engine::LoadedModel> compiled;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Port> states;
  Metadata metadata;
  std::string deviceReason;

  const engine::Device& device() const { return *compiled->outline().device; }
  bool hasGenerator() const {
    return compiled->outline().inputs.size() > inputs.size() + states.size();
  }
};

namespace detail {

struct Access {
  static Tensor wrap(ops::Tensor tensor, Location location = Location::Host,
                     std::shared_ptr<const engine::Device> device = {}) {
    return Tensor(std::make_shared<Tensor::State>(
        Tensor::State{std::move(tensor), location, {}, std::move(device)}));
  }
  static const auto& stateOf(const Tensor& tensor) { return *tensor.state_; }
  static const ops::Tensor& unwrap(const Tensor& tensor) { return tensor.state_->tensor; }
  static Model compile(engine::Source source, const Options& options, bool mayCompileAhead = true);
  static const auto& stateOf(const Model& model) { return *model.state_; }
  static void replaceCode(Session& session, std::shared_ptr<const engine::ModelCode> code);
  static auto& stateOf(Session& session) { return *session.state_; }
};

std::vector<Port> toPublic(const std::vector<importers::Declaration>& declarations);

std::shared_ptr<const engine::Device> deviceOf(const Options& options);
engine::Settings settingsOf(const Options& options);
/// `device` is deviceOf(options), or null. It is opened again if a saved engine asks for tf32.
engine::Source sourceOf(const std::filesystem::path& path, const Options& options,
                        std::shared_ptr<const engine::Device> device = nullptr);
importers::Specialisation limitsOf(const Options& options);

/// Saves what `makeSource` gives, which is called once the options have been checked.
void writeEngine(const std::filesystem::path& engine, const Options& options,
                 const BuildOptions& build, const std::function<engine::Source()>& makeSource);

/// Compiles, for the source's absent device, what its limits and the options' samples call for.
void compileForEngine(engine::Source source, const Options& options);
/// The same for a generator, whose sizes the source has.
void compileGeneratorForEngine(engine::Source source, const Options& options);
/// As Source::generator has them.
std::map<std::string, std::string> textsOf(const GeneratorOptions& limits);

/// Puts in the source's settings the nodes that the options name, or that their samples overflow.
void widen(engine::Source& source, const Options& options);
/// Reports progress, and names the sample in any error.
void forEachSample(const Options& options, const std::string& activity,
                   const std::function<void(const std::vector<Tensor>&)>& visit);
/// What a model's graph takes in the interpreter: the host tensors, and any random generator.
std::vector<ops::Tensor> referenceInputs(const engine::Specialiser& specialiser,
                                         const std::vector<Tensor>& inputs);

/// Between the API's values and a run's. What a run gives is copied into new host memory.
engine::Content contentOf(const Value& value, const Port& port, engine::Workspace& workspace);
Value valueOf(const engine::Content& content, const Port& port, engine::Workspace& workspace);

/// A .pb file.
Value readProto(const std::filesystem::path& path, bool sequence, bool optional);

/// `role` is "input" or "output".
void checkCount(size_t count, const std::vector<Port>& ports, std::string_view role);
void checkType(const Tensor& input, const Port& port);
/// Throws unless the tensor is of numbers, in host memory.
const ops::Tensor& hostTensorOf(const Tensor& tensor);
/// Throws unless a tensor in a GPU's memory may be on `device`. Its `home` is null if it is
/// borrowed.
void checkIsOn(const engine::Device& device, const engine::Device* home);

/// Throws unless the tensor is of numbers, in the host's memory or that of `device`.
inline engine::TensorView viewOf(const Tensor& tensor, const engine::Device& device) {
  const auto& [inner, location, strings, home] = Access::stateOf(tensor);
  if (strings) toEngine(ElementType::String);  // Refuses them
  if (location == Location::Device) checkIsOn(device, home.get());
  return {inner.type(), inner.shape(), inner.data(), location == Location::Device,
          location == Location::Pinned};
}

PlanReport reportOf(const codegen::Target& target, const engine::Bucket& bucket,
                    const engine::Plan& plan);

}  // namespace detail
}  // namespace smalti
