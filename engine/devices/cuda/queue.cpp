#include "engine/devices/cuda/queue.h"

#include <map>

#include "engine/devices/cuda/kernel_call.h"
#include "ops/error.h"

namespace smalti::engine::cuda {
namespace {

/// Where a queue's work goes at present.
struct Destination {
  Context context;
  CUstream stream;
};

void follow(CUstream follower, CUstream leader, CUevent event) {
  SMALTI_CUDA(cuEventRecord, event, leader);
  SMALTI_CUDA(cuStreamWaitEvent, follower, event, 0);
}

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
      if (number != 0) follow(origin(), lane.stream.get(), fork_.get());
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
      if (number != 0) follow(lane.stream.get(), origin(), fork_.get());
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

class CudaQueue : public Queue {
 public:
  CudaQueue(const Context& context, bool dependentLaunch)
      : dependentLaunch_(dependentLaunch),
        stream_(createStream(context)),
        handover_(createEvent(context)),
        started_(createEvent(context, CU_EVENT_DEFAULT)),
        ended_(createEvent(context, CU_EVENT_DEFAULT)),
        destination_{context, stream_.get()} {}

  std::unique_ptr<Recording> record(std::span<const Launch> launches, bool stepByStep) override {
    const Current current(destination_.context);
    if (stepByStep || launches.empty()) {
      return std::make_unique<StepByStepRecording>(destination_, launches);
    }
    return std::make_unique<GraphRecording>(destination_, launches, dependentLaunch_);
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    if (bytes == 0) return;
    const Current current(destination_.context);
    SMALTI_CUDA(cuMemcpyAsync, devicePointer(to), devicePointer(from), bytes, destination_.stream);
  }

  void divert(ForeignStream stream, const std::function<void()>& work) override {
    const Current current(destination_.context);
    moveTo(static_cast<CUstream>(stream));
    try {
      work();
    } catch (...) {
      moveTo(stream_.get());
      throw;
    }
    moveTo(stream_.get());
  }

  double time(const std::function<void()>& work) override {
    const Current current(destination_.context);
    SMALTI_CUDA(cuEventRecord, started_.get(), destination_.stream);
    work();
    SMALTI_CUDA(cuEventRecord, ended_.get(), destination_.stream);
    check(driver().cuEventSynchronize(ended_.get()), runningKernels);
    float milliseconds = 0;
    SMALTI_CUDA(cuEventElapsedTime, &milliseconds, started_.get(), ended_.get());
    return milliseconds / 1e3;
  }

  void follow(Queue& leader) override {
    const Current current(destination_.context);
    cuda::follow(destination_.stream, static_cast<CudaQueue&>(leader).destination_.stream,
                 handover_.get());
  }

  void mark(size_t number) override {
    const Current current(destination_.context);
    while (marks_.size() <= number) marks_.push_back(createEvent(destination_.context));
    SMALTI_CUDA(cuEventRecord, marks_[number].get(), destination_.stream);
  }

  void await(size_t number) override {
    const Current current(destination_.context);
    check(driver().cuEventSynchronize(marks_[number].get()), runningKernels);
  }

  void finish() override {
    const Current current(destination_.context);
    check(driver().cuStreamSynchronize(destination_.stream), runningKernels);
  }

 private:
  static constexpr std::string_view runningKernels =
      "a kernel failed (a step-by-step run will name it)";

  void moveTo(CUstream stream) {
    cuda::follow(stream, std::exchange(destination_.stream, stream), handover_.get());
  }

  bool dependentLaunch_;
  Owned<CUstream> stream_;
  Owned<CUevent> handover_;
  Owned<CUevent> started_;
  Owned<CUevent> ended_;
  std::vector<Owned<CUevent>> marks_;
  Destination destination_;
};

}  // namespace

std::unique_ptr<Queue> createQueue(const Context& context, bool dependentLaunch) {
  const Current current(context);
  return std::make_unique<CudaQueue>(context, dependentLaunch);
}

}  // namespace smalti::engine::cuda
