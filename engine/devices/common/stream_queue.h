#pragma once

// A Queue over streams and events, which CUDA and HIP have alike. It remains to give it `record`.
//
// `Api` names a driver's Context, Stream and Event; Current, which makes a context the thread's for
// a scope; and, as static functions that need that, the calls below.

#include <utility>
#include <vector>

#include "engine/devices/common/device.h"

namespace smalti::internal::engine {

/// What waiting for a stream was doing, if that fails.
constexpr std::string_view runningKernels = "a kernel failed (a step-by-step run will name it)";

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
    Api::await(destination_.stream);
  }

 protected:
  const Destination& destination() const { return destination_; }

 private:
  template <class Handle>
  using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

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

}  // namespace smalti::internal::engine
