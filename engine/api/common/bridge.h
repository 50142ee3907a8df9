#pragma once

// Between the public API's types and the engine's.

#include "engine/api/common/namespaces.h"
#include "engine/devices/cpu/host_device.h"
#include "engine/devices/open_device.h"
#include "engine/runtime/host_ops/workspace.h"
#include "engine/runtime/loading/loaded_model.h"
#include "engine/runtime/runner/runner.h"
#include "engine/runtime/saved/setup.h"
#include "engine/support/stop.h"
#include "engine/support/text.h"
#include "ops/library/tensors/random.h"
#include "ops/support/cores.h"
#include "ops/support/error.h"
#include "ops/support/parallel.h"
#include "ops/support/thread_limit.h"

#include "smalti/error.h"
#include "smalti/saved.h"
#include "smalti/session.h"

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
  std::map<std::string, std::string> notes;
  std::string deviceReason;
  int threads = ops::ThreadLimit::current();  ///< The limit under which it was loaded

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
  /// `load` is called once the device's memory has been measured.
  static Model make(const engine::Setup& setup, const importers::Metadata& metadata,
                    std::string deviceReason,
                    const std::function<std::shared_ptr<const engine::LoadedModel>()>& load);
  static const auto& stateOf(const Model& model) { return *model.state_; }
  static void replaceCode(Session& session, std::shared_ptr<const engine::ModelCode> code);
  static auto& stateOf(Session& session) { return *session.state_; }
};

std::vector<Port> toPublic(const std::vector<importers::Declaration>& declarations);

std::shared_ptr<const engine::Device> deviceOf(const Options& options);
/// Its `warn` is the way of every warning: to the logger, and to Options::onWarning.
engine::Settings settingsOf(const Options& options);
importers::Specialisation limitsOf(const Options& options);

/// `device` is deviceOf(options), or null.
engine::Setup setupOf(const Options& options, std::shared_ptr<const engine::Device> device);
/// The same with that device, once every option has been checked.
engine::Setup checkedSetupOf(const Options& options);
/// Opens the device again if a saved engine asks for tf32.
void honourSavedPrecision(engine::Setup& setup, const Options& options);
Metadata toPublic(const importers::Metadata& metadata);

// libsmalti and libsmalti-runtime each have their own of these three.

Model loadEngine(const std::shared_ptr<const engine::saved::Reader>& file, const Options& options);
/// `onnx` is a path, or the caller's bytes.
Model loadOnnx(const std::variant<std::filesystem::path, importers::FileBytes>& onnx,
               const Options& options);
/// A .pb file.
Value readProto(const std::filesystem::path& path, bool sequence, bool optional);

/// Refers to the caller's memory.
importers::FileBytes asFile(std::span<const std::byte> bytes);
Tensor textOf(const Shape& shape, std::vector<std::string> strings);

/// Between the API's values and a run's. What a run gives is copied into new host memory.
engine::Content contentOf(const Value& value, const Port& port, engine::Workspace& workspace);
Value valueOf(const engine::Content& content, const Port& port, engine::Workspace& workspace);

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

}  // namespace detail
}  // namespace smalti
