#include "tests/support/checked_run.h"

#include <algorithm>
#include <mutex>

#include "codegen/tile/program.h"
#include "engine/run_graph.h"
#include "ops/error.h"
#include "tests/support/models.h"

namespace smalti::tests {

using namespace engine;
using namespace ops;

namespace {

/// Another device, with poisoned allocations and a record of what it loads.
class WatchedDevice : public Device {
 public:
  explicit WatchedDevice(std::shared_ptr<const Device> device) : device_(std::move(device)) {}

  const std::string& programs() const { return programs_; }

  std::shared_ptr<const Function> load(std::string_view code,
                                       const codegen::Program& program) const override {
    {
      const std::lock_guard lock(mutex_);
      programs_ += (programs_.empty() ? "" : " ") + program.name;
    }
    return device_->load(code, program);
  }

  Memory allocate(int64_t bytes, MemoryKind kind) const override {
    Memory memory = device_->allocate(bytes, kind);
    const std::vector poison(bytes, std::byte{0xff});
    device_->copy(memory.get(), poison.data(), bytes);
    return memory;
  }

  std::string name() const override { return device_->name(); }
  const codegen::Target& target() const override { return device_->target(); }
  std::string codeFormat() const override { return device_->codeFormat(); }
  CompiledCode compile(const codegen::Program& program) const override {
    return device_->compile(program);
  }
  bool usesHostMemory() const override { return device_->usesHostMemory(); }
  void copy(std::byte* to, const std::byte* from, int64_t bytes) const override {
    device_->copy(to, from, bytes);
  }
  std::unique_ptr<Queue> createQueue() const override { return device_->createQueue(); }

 private:
  std::shared_ptr<const Device> device_;
  mutable std::mutex mutex_;
  mutable std::string programs_;
};

}  // namespace

CheckedRun runAndCompare(const Graph& graph, std::shared_ptr<const Device> device,
                         const std::vector<Tensor>& inputs, const std::vector<Tensor>& expected,
                         const Settings& settings) {
  const auto watched = std::make_shared<WatchedDevice>(std::move(device));
  std::string failure;
  try {
    const std::vector<Tensor> outputs = runGraph(graph, watched, inputs, settings);
    SMALTI_CHECK(outputs.size() == expected.size());
    for (size_t port = 0; port < outputs.size(); ++port) {
      const double tolerance =
          std::max(toleranceOf(settings.precision), toleranceOf(expected[port].type()));
      const std::string how = difference(outputs[port], expected[port], tolerance);
      if (!how.empty()) failure += fmt::format("output {} {}\n", graph.outputs[port].name, how);
    }
  } catch (const Error& error) {
    failure = error.what();
  }
  return {watched->programs(), failure};
}

}  // namespace smalti::tests
