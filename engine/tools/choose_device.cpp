#include "engine/tools/tools.h"

#include <algorithm>

#include "engine/compiler/cache/disk_cache.h"
#include "engine/compiler/fusion/lower_graph.h"
#include "engine/compiler/service/make_loader.h"
#include "engine/compiler/service/outline_kernel.h"
#include "engine/compiler/service/specialiser.h"
#include "engine/devices/cpu/cpu_device.h"
#include "engine/devices/open_device.h"
#include "engine/runtime/loading/encoding.h"
#include "engine/support/text.h"
#include "ops/expr/expr_walk.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

/// What a device takes, in seconds, or does in one.
struct Rates {
  double run;     ///< Besides its kernels
  double kernel;  ///< Besides its work
  double operations;
  double bytes;
};

// Measured on an H100 and its Sapphire Rapids host; see docs/reference/devices.md.
constexpr double gpuRoundTrip = 20e-6;
constexpr double gpuLaunch = 2e-6;
constexpr double gpuShareOfPeak = 0.3;
constexpr double linkBytesPerSecond = 8e9;
constexpr double coreOperationsPerVectorByte = 1.8e9;
constexpr double coreBytesPerSecond = 40e9;
constexpr double wakingThreads = 8e-6;
constexpr double forkAndJoin = 2e-6;
constexpr double shareOfThreads = 0.5;
/// For a driver that does not say: one of AMD's SMs, from the cards' specifications,
/// and otherwise a whole integrated GPU.
constexpr Ceilings amdMultiprocessor{.bytes = 15e9, .float32Operations = 0.25e12};
constexpr Ceilings modestCeilings{.bytes = 50e9, .float32Operations = 1e12};

/// Up to this size, a model that the host must steer spends its time on trips to a GPU.
constexpr size_t mostSteeredBytes = 8 << 20;
constexpr int64_t typicalLength = 128;

double secondsOf(const KernelCost& cost, const Rates& rates) {
  return rates.kernel + std::max(cost.operations / rates.operations, cost.bytes / rates.bytes);
}

Rates ratesOfCore(const codegen::Target& target) {
  return {0, 0, coreOperationsPerVectorByte * target.vectorBytes, coreBytesPerSecond};
}

double cpuSeconds(const std::vector<KernelCost>& costs, const codegen::Target& target) {
  const Rates one = ratesOfCore(target);
  const double cores = std::max(1.0, shareOfThreads * target.processors);
  const Rates all{wakingThreads, forkAndJoin, one.operations * cores, one.bytes * cores};
  int64_t work = 0;
  double alone = 0, shared = all.run;
  for (const KernelCost& cost : costs) {
    work += cost.operations + cost.bytes;
    alone += secondsOf(cost, one);
    shared += std::min(secondsOf(cost, one), secondsOf(cost, all));
  }
  return work < leastWakingWork ? alone : shared;
}

Ceilings peakOf(const Device& gpu) {
  if (const Ceilings known = gpu.ceilings(); known.bytes > 0) return known;
  if (gpu.target().architecture != codegen::Architecture::Amd) return modestCeilings;
  const int count = gpu.target().processors;
  return {count * amdMultiprocessor.bytes, count * amdMultiprocessor.float32Operations};
}

double gpuSeconds(const std::vector<KernelCost>& costs, int64_t portBytes, const Device& gpu) {
  const Ceilings peak = peakOf(gpu);
  const double transfers = gpu.reachesHostMemory() ? 0 : portBytes / linkBytesPerSecond;
  const Rates rates{gpuRoundTrip + transfers, gpuLaunch, gpuShareOfPeak * peak.float32Operations,
                    gpuShareOfPeak * peak.bytes};
  double seconds = rates.run;
  for (const KernelCost& cost : costs) seconds += secondsOf(cost, rates);
  return seconds;
}

SymbolValues typicalSizes(const Graph& graph, const importers::Specialisation& limits) {
  SymbolValues sizes;
  for (const Port& input : graph.inputs) {
    const Shape& shape = graph[input.value].shape;
    for (size_t d = 0; d < shape.size(); ++d) {
      if (shape[d].op() != Op::Symbol) continue;
      const auto [low, high] = shape[d].bounds();
      const bool limited = limits.shapes.contains(input.name) && high < Bounds::unbounded;
      int64_t& size = sizes[shape[d].name()];
      size = std::max(size, limited ? high : std::clamp(d == 0 ? 1 : typicalLength, low, high));
    }
  }
  return sizes;
}

DeviceChoice chooseBySize(const importers::OnnxModel& model) {
  size_t bytes = 0;
  for (const auto& [location, file] : model.toFiles()) bytes += file.size;
  const bool small = bytes <= mostSteeredBytes;
  return {small, fmt::format("the model's work depends on its data, and it is {} {} MB",
                             small ? "within" : "over", mostSteeredBytes >> 20)};
}

std::string describe(double seconds) {
  return seconds < 1e-3 ? fmt::format("{:.3g} us", seconds * 1e6)
                        : fmt::format("{:.3g} ms", seconds * 1e3);
}

/// Also where no tensor has that type, as in a Pow or a Resize of integers.
bool computesInFloat64(std::vector<codegen::Kernel> kernels) {
  bool found = false;
  for (codegen::Kernel& kernel : kernels) {
    for (codegen::Stage& stage : kernel.stages) {
      forEachExpression(stage, [&](const Expr& root) {
        forEachNode(root, [&](const Expr& node) { found |= node.type() == ElementType::Float64; });
      });
    }
  }
  return found;
}

DeviceChoice forSavedCode() { return {false, "the saved engine has code for it"}; }

DeviceChoice estimate(const Source& source, const codegen::Target& cpu, const Device& gpu) {
  std::optional<Graph> graph = Specialiser(source.model, source.limits).generalGraph();
  if (!graph && gpu.target().float64) return chooseBySize(source.model);
  if (!graph) {
    return {true, fmt::format("the model's work depends on its data, and may need float64, which "
                              "{} lacks",
                              gpu.name())};
  }

  const FusedModel model = lowerGraph(std::move(*graph), cpu, ElementType::Float32);
  if (!gpu.target().float64 && computesInFloat64(model.kernels))
    return {true, fmt::format("the model uses float64, which {} lacks", gpu.name())};
  if (source.settings.archive) return forSavedCode();
  const SymbolValues sizes = typicalSizes(model.graph, source.limits);
  const auto costs = mapped(model.kernels, [&](const codegen::Kernel& kernel) {
    return costOf(outlineOf(kernel), sizes);
  });
  int64_t portBytes = 0;
  for (const auto* ports : {&model.graph.inputs, &model.graph.outputs}) {
    for (const Port& port : *ports) {
      const Value& value = model.graph[port.value];
      portBytes += evaluate(product(value.shape), sizes) * bytesOf(value.type);
    }
  }
  const double onCpu = cpuSeconds(costs, cpu), onGpu = gpuSeconds(costs, portBytes, gpu);
  return {onCpu <= onGpu,
          fmt::format("a run should take about {} on the CPU, and {} on {} with its transfers",
                      describe(onCpu), describe(onGpu), gpu.name())};
}

std::string whyNoGpu() {
  const std::vector<std::string> reasons = openFirstGpu(false).passedOver;
  return reasons.empty() ? "no GPU was found" : join(reasons, "; ");
}

}  // namespace

double secondsOfWork(const KernelCost& cost, ElementType operandType, const Device& device) {
  const codegen::Target& target = device.target();
  if (!target.isGpu()) return secondsOf(cost, ratesOfCore(target)) / target.processors;
  const Ceilings peak = peakOf(device);
  const double narrow = bytesOf(operandType) < 4 ? peak.float16Operations : 0;
  return secondsOf(cost, {0, 0, std::max(narrow, peak.float32Operations), peak.bytes}) /
         gpuShareOfPeak;
}

DeviceChoice chooseDevice(const Source& source, const codegen::Target& cpu, const Device& gpu) {
  if (source.settings.archive && gpu.target().float64) return forSavedCode();
  if (source.tensorFloat32) return {false, "tf32 needs a GPU"};
  if (source.settings.precision != ElementType::Float32) {
    return {false, fmt::format("{} is fastest there", nameOf(source.settings.precision))};
  }
  if (const std::string obstacle = obstacleToCompiling(gpu.target()); !obstacle.empty())
    return {true, fmt::format("{} cannot be used: {}", gpu.name(), obstacle)};
  if (source.model.digest.empty()) return estimate(source, cpu, gpu);
  const DiskCache cache = DiskCache::ofKernels();
  const std::string key =
      "device " + encode(source.model.digest, source.limits, keyOf(cpu), gpu.name(),
                         keyOf(gpu.target()), peakOf(gpu), gpu.reachesHostMemory(),
                         source.settings.archiveDigest);
  if (const auto known = cache.read(key)) return decode<DeviceChoice>(known->text());
  DeviceChoice choice = estimate(source, cpu, gpu);
  cache.write(key, encode(choice));
  return choice;
}

std::string settleDevice(Source& source, int threads) {
  if (!source.device->target().isGpu()) return whyNoGpu();
  std::shared_ptr<const Device> cpu = openCpu(threads);
  DeviceChoice choice = chooseDevice(source, cpu->target(), *source.device);
  if (choice.takesCpu) {
    source.device = std::move(cpu);
    adoptSavedCode(source);
  }
  return std::move(choice.reason);
}

}  // namespace smalti::internal::engine
