#include "tests/support/checked_run.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <sstream>

#include "codegen/tile/program.h"
#include "engine/tools/tools.h"
#include "ops/support/error.h"
#include "tests/support/forwarding_device.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {

using namespace engine;

namespace {

/// Poisons its allocations and notes what it loads.
class WatchedDevice : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  const std::string& programs() const { return programs_; }

  std::shared_ptr<const Function> load(std::string_view code,
                                       const engine::Linkage& linkage) const override {
    {
      const std::lock_guard lock(mutex_);
      programs_ += (programs_.empty() ? "" : " ") + linkage.name;
    }
    return ForwardingDevice::load(code, linkage);
  }

  Memory allocate(int64_t bytes, MemoryKind kind) const override {
    Memory memory = ForwardingDevice::allocate(bytes, kind);
    const std::vector poison(bytes, std::byte{0xff});
    copy(memory.get(), poison.data(), bytes);
    return memory;
  }

 private:
  mutable std::mutex mutex_;
  mutable std::string programs_;
};

class SmallerDevice : public ForwardingDevice {
 public:
  SmallerDevice(const std::shared_ptr<const Device>& device, int processors)
      : ForwardingDevice(device), target_(device->target()) {
    target_.processors = processors;
  }

  const codegen::Target& target() const override { return target_; }

 private:
  codegen::Target target_;
};

}  // namespace

std::shared_ptr<const Device> withProcessors(const std::shared_ptr<const Device>& gpu,
                                             int processors) {
  return std::make_shared<SmallerDevice>(gpu, processors);
}

std::pair<unsigned, unsigned> randomSeeds(unsigned usualCount) {
  std::pair<unsigned, unsigned> seeds{0, usualCount};
  const char* range = std::getenv("SMALTI_RANDOM_SEEDS");
  char dash = 0;
  if (range != nullptr && !(std::istringstream(range) >> seeds.first >> dash >> seeds.second))
    invalidInput("SMALTI_RANDOM_SEEDS is not FIRST-END");
  return seeds;
}

CheckedRun runAndCompare(const Graph& graph, std::shared_ptr<const Device> device,
                         const std::vector<Tensor>& inputs, const std::vector<Tensor>& expected,
                         const Settings& settings) {
  const auto watched = std::make_shared<WatchedDevice>(std::move(device));
  // tf32 has the digits of a Float16.
  const ElementType precision =
      watched->target().tensorFloat32 ? ElementType::Float16 : settings.precision;
  std::string failure;
  try {
    const std::vector<Tensor> outputs = runGraph(graph, watched, inputs, settings);
    SMALTI_CHECK(outputs.size() == expected.size());
    for (size_t port = 0; port < outputs.size(); ++port) {
      const double tolerance = std::max(toleranceOf(precision), toleranceOf(expected[port].type()));
      const std::string how = difference(outputs[port], expected[port], tolerance);
      if (!how.empty()) failure += fmt::format("output {} {}\n", graph.outputs[port].name, how);
    }
  } catch (const Error& error) {
    failure = error.what();
  }
  return {watched->programs(), failure};
}

}  // namespace smalti::internal::tests
