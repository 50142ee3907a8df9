#include "engine/devices/cuda/queue.h"

#include <map>
#include <utility>

#include "engine/devices/common/stream_queue.h"
#include "engine/devices/cuda/kernel_call.h"
#include "ops/support/error.h"

namespace smalti::internal::engine::cuda {
namespace {

/// For StreamQueue.
struct Api {
  using Context = cuda::Context;
  using Current = cuda::Current;
  using Stream = CUstream;
  using Event = CUevent;

  static Owned<Stream> createStream(const Context& context) { return cuda::createStream(context); }
  static Owned<Event> createEvent(const Context& context, bool timed) {
    return cuda::createEvent(context, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
  }
  static void record(Event event, Stream stream) { SMALTI_CUDA(cuEventRecord, event, stream); }
  static void waitFor(Stream stream, Event event) {
    SMALTI_CUDA(cuStreamWaitEvent, stream, event, 0);
  }
  static void await(Event event) { check(driver().cuEventSynchronize(event), runningKernels); }
  static void await(Stream stream) { check(driver().cuStreamSynchronize(stream), runningKernels); }
  static float millisecondsBetween(Event start, Event end) {
    float milliseconds = 0;
    SMALTI_CUDA(cuEventElapsedTime, &milliseconds, start, end);
    return milliseconds;
  }
  static void copy(std::byte* to, const std::byte* from, int64_t bytes, Stream stream) {
    SMALTI_CUDA(cuMemcpyAsync, devicePointer(to), devicePointer(from), bytes, stream);
  }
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
        follow(ahead, dependentLaunch && launch.after.empty() ? programmaticEdge : plainEdge);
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
