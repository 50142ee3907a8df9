#include "engine/devices/cuda/queue.h"

#include <map>

#include "engine/devices/cuda/kernel_call.h"
#include "engine/devices/stream_queue.h"
#include "ops/error.h"

namespace smalti::engine::cuda {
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

/// Builds a graph by launching on streams of its own while the driver captures them.
class Capture {
 public:
  Capture(const Context& context, std::span<const Launch> launches, bool dependentLaunch)
      : context_(context), dependentLaunch_(dependentLaunch), fork_(createEvent(context)) {
    lanes_[0].stream = createStream(context);
    for (const Launch& launch : launches) {
      Lane& lane = lanes_[launch.stream];
      if (!lane.stream) lane.stream = createStream(context);
      for (const int awaited : launch.after) ended_[awaited] = createEvent(context);
    }
    SMALTI_CUDA(cuStreamBeginCapture, origin(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  }
  Capture(const Capture&) = delete;

  ~Capture() {
    if (!capturing_) return;
    CUgraph abandoned = nullptr;
    if (driver().cuStreamEndCapture(origin(), &abandoned) == CUDA_SUCCESS) {
      driver().cuGraphDestroy(abandoned);
    }
  }

  /// Takes the launches in order.
  CUgraphNode add(KernelCall& call) {
    if (added_ == 0) fork();
    const Launch& launch = call.launch();
    Lane& lane = lanes_.at(launch.stream);
    CUstream stream = lane.stream.get();
    for (const int awaited : launch.after) {
      SMALTI_CUDA(cuStreamWaitEvent, stream, ended_.at(awaited).get(), 0);
    }
    // A kernel's own wait is only promised to cover the kernel ahead of it on its stream.
    call.start(stream, dependentLaunch_ && lane.used && launch.after.empty());
    lane.used = true;
    if (const auto event = ended_.find(added_++); event != ended_.end()) {
      SMALTI_CUDA(cuEventRecord, event->second.get(), stream);
    }
    return lastNode(stream);
  }

  Owned<CUgraph> end() {
    for (const auto& [number, lane] : lanes_) {
      if (number != 0) Streams::chain(origin(), lane.stream.get(), fork_.get());
    }
    capturing_ = false;
    CUgraph graph = nullptr;
    SMALTI_CUDA(cuStreamEndCapture, origin(), &graph);
    return own(context_, graph, driver().cuGraphDestroy);
  }

 private:
  struct Lane {
    Owned<CUstream> stream;
    bool used = false;
  };

  CUstream origin() const { return lanes_.at(0).stream.get(); }

  /// Draws the other streams into the capture while it is empty, so that this adds no edge.
  void fork() {
    for (const auto& [number, lane] : lanes_) {
      if (number != 0) Streams::chain(lane.stream.get(), origin(), fork_.get());
    }
  }

  static CUgraphNode lastNode(CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUgraphNode* nodes = nullptr;
    const CUgraphEdgeData* edges = nullptr;
    size_t count = 0;
    SMALTI_CUDA(cuStreamGetCaptureInfo, stream, &status, nullptr, nullptr, &nodes, &edges, &count);
    SMALTI_CHECK(status == CU_STREAM_CAPTURE_STATUS_ACTIVE && count == 1);
    return nodes[0];
  }

  Context context_;
  bool dependentLaunch_;
  Owned<CUevent> fork_;
  std::map<int, Lane> lanes_;
  std::map<int, Owned<CUevent>> ended_;  ///< By the position of a launch that another stream awaits
  int added_ = 0;
  bool capturing_ = true;
};

class GraphRecording : public Recording {
 public:
  GraphRecording(const Destination& destination, std::span<const Launch> launches,
                 bool dependentLaunch)
      : destination_(destination), calls_(launches.begin(), launches.end()) {
    Capture capture(destination.context, launches, dependentLaunch);
    for (KernelCall& call : calls_) nodes_.push_back(capture.add(call));
    graph_ = capture.end();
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
      call.start(destination_.stream, false);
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

}  // namespace smalti::engine::cuda
