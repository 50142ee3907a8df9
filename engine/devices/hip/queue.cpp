#include "engine/devices/hip/queue.h"

#include <algorithm>

#include "engine/devices/common/stream_queue.h"
#include "ops/support/error.h"

namespace smalti::internal::engine::hip {
namespace {

class HipQueue : public StreamQueue<Api> {
 public:
  explicit HipQueue(int ordinal) : StreamQueue(ordinal), fork_(Api::createEvent(ordinal, false)) {}

  std::unique_ptr<Recording> record(std::span<const Launch> launches, bool stepByStep) override {
    const Current current(destination().context);
    return std::make_unique<Launches>(*this, launches, stepByStep);
  }

 private:
  class Launches : public Recording {
   public:
    Launches(HipQueue& queue, std::span<const Launch> launches, bool stepByStep)
        : queue_(queue),
          stepByStep_(stepByStep),
          launches_(launches.begin(), launches.end()),
          ended_(launches.size()) {
      const int ordinal = queue.destination().context;
      for (Launch& launch : launches_) {
        if (stepByStep) {
          launch.stream = 0;
          launch.after.clear();
        }
        branches_ = std::max<size_t>(branches_, launch.stream);
        for (const int awaited : launch.after) ended_[awaited] = Api::createEvent(ordinal, false);
        arguments_.resize(std::max(arguments_.size(), launch.words.size()));
      }
      while (queue.branches_.size() < branches_)
        queue.branches_.push_back(Api::createStream(ordinal));
    }

    void rebind(int position, const Launch& launch) override {
      launches_[position].words = launch.words;
      launches_[position].blocks = launch.blocks;
    }

    void replay() override {
      const Current current(queue_.destination().context);
      Event fork = queue_.fork_.get();
      const auto join = [&] {
        for (size_t branch = 1; branch <= branches_; ++branch)
          chain(stream(0), stream(branch), fork);
      };
      for (size_t branch = 1; branch <= branches_; ++branch) chain(stream(branch), stream(0), fork);
      try {
        for (size_t position = 0; position < launches_.size(); ++position) start(position);
      } catch (...) {
        join();  // So that waiting for the queue still waits for every kernel
        throw;
      }
      join();
    }

   private:
    Stream stream(size_t number) const {
      return number == 0 ? queue_.destination().stream : queue_.branches_[number - 1].get();
    }

    void start(size_t position) {
      Launch& launch = launches_[position];
      if (launch.blocks > UINT32_MAX / launch.threads)
        ops::unsupported("{}: {} blocks are more than a grid holds", launch.label, launch.blocks);
      Stream on = stream(launch.stream);
      for (const int awaited : launch.after) Api::waitFor(on, ended_[awaited].get());
      for (size_t word = 0; word < launch.words.size(); ++word)
        arguments_[word] = &launch.words[word];
      Status status = runtime().hipModuleLaunchKernel(
          static_cast<const LoadedKernel&>(*launch.function).entry, launch.blocks, 1, 1,
          launch.threads, 1, 1, launch.localBytes, on, arguments_.data(), nullptr);
      if (status == success && stepByStep_) status = runtime().hipStreamSynchronize(on);
      if (status != success) {
        check(status, fmt::format("running {} ({} blocks of {} threads, {} shared bytes)",
                                  launch.label, launch.blocks, launch.threads, launch.localBytes));
      }
      if (ended_[position]) Api::record(ended_[position].get(), on);
    }

    HipQueue& queue_;
    bool stepByStep_;
    std::vector<Launch> launches_;
    /// For each launch that another stream awaits.
    std::vector<std::shared_ptr<OpaqueEvent>> ended_;
    size_t branches_ = 0;
    std::vector<void*> arguments_;
  };

  std::shared_ptr<OpaqueEvent> fork_;
  /// Streams 1 and up of every recording.
  std::vector<std::shared_ptr<OpaqueStream>> branches_;
};

}  // namespace

std::unique_ptr<Queue> createQueue(int ordinal) {
  const Current current(ordinal);
  return std::make_unique<HipQueue>(ordinal);
}

}  // namespace smalti::internal::engine::hip
