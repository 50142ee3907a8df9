#pragma once

// A Queue and a Device over streams and events, which CUDA and HIP have alike.
//
// `Api` names a driver's Context, Stream and Event; Current, which makes a context the thread's for
// a scope; and, as static functions that need that, the calls below.

#include <utility>
#include <vector>

#include "engine/devices/common/driver.h"
#include "engine/devices/common/gpus.h"

namespace smalti::internal::engine {

/// It remains to give it `record`.
template <class Api>
class StreamQueue : public Queue {
 public:
  using Context = Api::Context;
  using Current = Api::Current;
  using Stream = Api::Stream;
  using Event = Api::Event;

  /// Where the queue's work goes at present.
  struct Destination {
    Context context;
    Stream stream;
  };

  /// Makes `follower` wait for the work so far of `leader`. `event` is then free again.
  static void chain(Stream follower, Stream leader, Event event) {
    Api::record(event, leader);
    Api::waitFor(follower, event);
  }

  /// `context` must be current.
  explicit StreamQueue(const Context& context)
      : stream_(Api::createStream(context)),
        handover_(Api::createEvent(context, false)),
        started_(Api::createEvent(context, true)),
        ended_(Api::createEvent(context, true)),
        destination_{context, stream_.get()} {}

  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    if (bytes == 0) return;
    const Current current(destination_.context);
    Api::copy(to, from, bytes, destination_.stream);
  }

  void divert(ForeignStream stream, const std::function<void()>& work) override {
    const Current current(destination_.context);
    moveTo(static_cast<Stream>(stream));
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
    Api::record(started_.get(), destination_.stream);
    work();
    Api::record(ended_.get(), destination_.stream);
    Api::await(ended_.get());
    return Api::millisecondsBetween(started_.get(), ended_.get()) / 1e3;
  }

  void follow(Queue& leader) override {
    const Current current(destination_.context);
    chain(destination_.stream, static_cast<StreamQueue&>(leader).destination_.stream,
          handover_.get());
  }

  void mark(size_t number) override {
    const Current current(destination_.context);
    while (marks_.size() <= number) marks_.push_back(Api::createEvent(destination_.context, false));
    Api::record(marks_[number].get(), destination_.stream);
  }

  void await(size_t number) override {
    const Current current(destination_.context);
    Api::await(marks_[number].get());
  }

  void finish() override {
    const Current current(destination_.context);
    Api::await(destination_.stream, runningKernels);
  }

 protected:
  const Destination& destination() const { return destination_; }

 private:
  void moveTo(Stream stream) {
    chain(stream, std::exchange(destination_.stream, stream), handover_.get());
  }

  Owned<Stream> stream_;
  Owned<Event> handover_;
  Owned<Event> started_;
  Owned<Event> ended_;
  std::vector<Owned<Event>> marks_;
  Destination destination_;
};

struct GpuDescription {
  std::string name;
  bool integrated;
  bool readsPageable;  ///< A discrete card may too, but slowly
  codegen::Target target;
};

/// It remains to give it `load`, `allocate` and `createQueue`.
template <class Api>
class StreamDevice : public Device {
 public:
  using Context = Api::Context;
  using Current = Api::Current;

  StreamDevice(GpuDescription gpu, Context context)
      : gpu_(std::move(gpu)), context_(std::move(context)) {
    const Current current(context_);
    idleStream_ = Api::createStream(context_);
  }

  std::string name() const override { return gpu_.name; }
  const codegen::Target& target() const override { return gpu_.target; }
  bool usesHostMemory() const override { return false; }
  bool reachesHostMemory() const override { return gpu_.integrated && gpu_.readsPageable; }
  bool isIntegrated() const override { return gpu_.integrated; }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) const override {
    if (bytes == 0) return;
    const Current current(context_);
    Api::copy(to, from, bytes, Api::threadsOwnStream());
    Api::await(Api::threadsOwnStream());
  }

  std::optional<int64_t> bytesInUse() const override {
    const Current current(context_);
    size_t free = 0, total = 0;
    Api::measureMemory(&free, &total);
    return total - free;
  }

  /// Once a context has a sticky error, the driver gives it for every stream.
  std::string failure() const override {
    return obstacleTo([&] {
      const Current current(context_);
      Api::query(idleStream_.get());
    });
  }

  void finish() const override {
    const Current current(context_);
    Api::awaitDevice();
  }

  void await(ForeignStream stream) const override {
    const Current current(context_);
    Api::await(static_cast<Api::Stream>(stream));
  }

 protected:
  const Context& context() const { return context_; }

 private:
  GpuDescription gpu_;
  Context context_;
  Owned<typename Api::Stream> idleStream_;
};

}  // namespace smalti::internal::engine
