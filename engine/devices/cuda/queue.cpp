
#include <algorithm>
#include <map>

#include "engine/devices/common/stream_device.h"
#include "engine/devices/cuda/launching.h"

namespace smalti::internal::engine::cuda {
namespace {

/// A Launch as the driver takes it. Its errors name the kernel, and it needs a current context.
class KernelCall {
 public:
  explicit KernelCall(const Launch& launch)
      : launch_(launch), tensorMaps_(launch.tensorMaps.size()) {
    if (launch.blocks > INT32_MAX) {
      ops::unsupported("{}: {} blocks are more than a grid holds", launch.label, launch.blocks);
    }
    for (uint64_t& word : launch_.words) arguments_.push_back(&word);
    for (CUtensorMap& map : tensorMaps_) arguments_.push_back(&map);
    encodeTensorMaps();
  }
  KernelCall(KernelCall&&) noexcept = default;

  const Launch& launch() const { return launch_; }

  /// Takes other addresses. Allocates nothing.
  void rebind(const Launch& launch) {
    std::copy(launch.words.begin(), launch.words.end(), launch_.words.begin());
    launch_.blocks = launch.blocks;
    launch_.tensorMaps = launch.tensorMaps;
    encodeTensorMaps();
  }

  void start(CUstream stream) {
    const CUDA_KERNEL_NODE_PARAMS call = parameters();
    CUlaunchAttribute cluster = clusterAttribute();
    const CUlaunchConfig config{.gridDimX = call.gridDimX,
                                .gridDimY = call.gridDimY,
                                .gridDimZ = call.gridDimZ,
                                .blockDimX = call.blockDimX,
                                .blockDimY = call.blockDimY,
                                .blockDimZ = call.blockDimZ,
                                .sharedMemBytes = call.sharedMemBytes,
                                .hStream = stream,
                                .attrs = &cluster,
                                .numAttrs = launch_.cluster > 1 ? 1U : 0U};
    check(driver().cuLaunchKernelEx(&config, call.func, call.kernelParams, nullptr), "launching");
  }

  /// Adds a node that has no edges yet.
  CUgraphNode addTo(CUgraph graph) {
    const CUDA_KERNEL_NODE_PARAMS call = parameters();
    CUgraphNode node = nullptr;
    check(driver().cuGraphAddKernelNode(&node, graph, nullptr, 0, &call), "recording");
    if (launch_.cluster > 1) {
      const CUlaunchAttribute cluster = clusterAttribute();
      check(driver().cuGraphKernelNodeSetAttribute(node, cluster.id, &cluster.value), "recording");
    }
    return node;
  }

  /// Gives this call's arguments to that node, in a graph instantiated from its own.
  void update(CUgraphExec graph, CUgraphNode node) {
    const CUDA_KERNEL_NODE_PARAMS call = parameters();
    check(driver().cuGraphExecKernelNodeSetParams(graph, node, &call), "rebinding");
  }

  void check(CUresult result, std::string_view action) const {
    if (result == CUDA_SUCCESS) return;
    ops::internalError("{} {} ({} blocks of {} threads, clusters of {}, {} shared bytes): {}",
                       action, launch_.label, launch_.blocks, launch_.threads, launch_.cluster,
                       launch_.localBytes, toString(result));
  }

 private:
  void encodeTensorMaps() try {
    for (size_t i = 0; i < tensorMaps_.size(); ++i) {
      const BoundTensorMap& map = launch_.tensorMaps[i];
      encodeTensorMap(tensorMaps_[i], map, launch_.addressOf(map));
    }
  } catch (const ops::Error& error) {
    ops::internalError("{}: {}", launch_.label, error.what());
  }

  CUDA_KERNEL_NODE_PARAMS parameters() {
    CUDA_KERNEL_NODE_PARAMS parameters{};
    parameters.func = static_cast<const LoadedKernel&>(*launch_.function).function;
    parameters.gridDimX = launch_.blocks;
    parameters.blockDimX = launch_.threads;
    parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1;
    parameters.sharedMemBytes = launch_.localBytes;
    parameters.kernelParams = arguments_.data();
    return parameters;
  }

  CUlaunchAttribute clusterAttribute() const {
    CUlaunchAttribute cluster{};
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {static_cast<unsigned>(launch_.cluster), 1, 1};
    return cluster;
  }

  Launch launch_;
  std::vector<CUtensorMap> tensorMaps_;
  std::vector<void*> arguments_;  ///< Point into the two above
};

using Streams = StreamQueue<Api>;
using Destination = Streams::Destination;

/// The later kernel starts when the earlier has ended.
constexpr CUgraphEdgeData plainEdge{};
/// It may start when the earlier one says so, and itself waits for that one's results.
constexpr CUgraphEdgeData programmaticEdge{.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                           .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};

Owned<CUgraph> createGraph(const Context& context) {
  CUgraph graph = nullptr;
  SMALTI_CUDA(cuGraphCreate, &graph, 0);
  return own(context, graph, driver().cuGraphDestroy);
}

/// The graph is built node by node. A stream capture would forbid every other thread to wait for
/// the device while it lasts, as PyTorch's `synchronize` and `empty_cache` do.
class GraphRecording : public Recording {
 public:
  GraphRecording(const Destination& destination, std::span<const Launch> launches,
                 bool dependentLaunch)
      : destination_(destination),
        calls_(launches.begin(), launches.end()),
        graph_(createGraph(destination.context)) {
    std::map<int, CUgraphNode> lastOnStream;
    for (KernelCall& call : calls_) {
      const Launch& launch = call.launch();
      CUgraphNode node = nodes_.emplace_back(call.addTo(graph_.get()));
      const auto follow = [&](CUgraphNode earlier, const CUgraphEdgeData& edge) {
        SMALTI_CUDA(cuGraphAddDependencies, graph_.get(), &earlier, &node, &edge, 1);
      };
      // A kernel's own wait is only promised to cover the kernel ahead of it on its stream.
      if (CUgraphNode ahead = std::exchange(lastOnStream[launch.stream], node))
        follow(ahead, dependentLaunch && launch.startsEarly && launch.after.empty()
                          ? programmaticEdge
                          : plainEdge);
      for (const int awaited : launch.after) follow(nodes_[awaited], plainEdge);
    }
    CUgraphExec executable = nullptr;
    SMALTI_CUDA(cuGraphInstantiate, &executable, graph_.get(), 0);
    executable_ = own(destination.context, executable, driver().cuGraphExecDestroy);
  }

  void rebind(int position, const Launch& launch) override {
    const Current current(destination_.context);
    calls_[position].rebind(launch);
    calls_[position].update(executable_.get(), nodes_[position]);
  }

  void replay() override {
    const Current current(destination_.context);
    SMALTI_CUDA(cuGraphLaunch, executable_.get(), destination_.stream);
  }

 private:
  const Destination& destination_;
  std::vector<KernelCall> calls_;
  std::vector<CUgraphNode> nodes_;
  Owned<CUgraph> graph_;  ///< Keeps the nodes, by which the executable's are named
  Owned<CUgraphExec> executable_;
};

class StepByStepRecording : public Recording {
 public:
  StepByStepRecording(const Destination& destination, std::span<const Launch> launches)
      : destination_(destination), calls_(launches.begin(), launches.end()) {}

  void rebind(int position, const Launch& launch) override {
    const Current current(destination_.context);
    calls_[position].rebind(launch);
  }

  void replay() override {
    const Current current(destination_.context);
    for (KernelCall& call : calls_) {
      call.start(destination_.stream);
      call.check(driver().cuStreamSynchronize(destination_.stream), "running");
    }
  }

 private:
  const Destination& destination_;
  std::vector<KernelCall> calls_;
};

class CudaQueue : public Streams {
 public:
  CudaQueue(const Context& context, bool dependentLaunch)
      : Streams(context), dependentLaunch_(dependentLaunch) {}

  std::unique_ptr<Recording> record(std::span<const Launch> launches, bool stepByStep) override {
    const Current current(destination().context);
    if (stepByStep || launches.empty()) {
      return std::make_unique<StepByStepRecording>(destination(), launches);
    }
    return std::make_unique<GraphRecording>(destination(), launches, dependentLaunch_);
  }

 private:
  bool dependentLaunch_;
};

}  // namespace

std::unique_ptr<Queue> createQueue(const Context& context, bool dependentLaunch) {
  const Current current(context);
  return std::make_unique<CudaQueue>(context, dependentLaunch);
}

}  // namespace smalti::internal::engine::cuda
