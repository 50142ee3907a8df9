#pragma once

// Graphs that run on one queue, and hand tensors to one another in the device's memory. The ports
// with one name share a buffer, which is as large as any of them can be and never moves. It keeps
// its contents from step to step, and starts with none.

#include <array>
#include <deque>

#include "engine/runtime/executor/executor.h"
#include "engine/runtime/loading/loaded_graph.h"

namespace smalti::internal::engine {

class DeviceGraphs {
 public:
  /// How the graphs are to be lowered. All their buckets are loaded at once.
  static GraphUse useOn(const codegen::Target& target);

  /// Each graph has at most one symbol, which is bounded.
  DeviceGraphs(const std::vector<std::shared_ptr<const LoadedGraph>>& graphs, const Loader& loader);
  ~DeviceGraphs();

  /// Queues a step, which `work` makes of the four calls below. At most one earlier step is still
  /// to be awaited. If this throws, there is no new step.
  void step(const std::function<void()>& work);
  /// To the start of a buffer, at most once in a step.
  void upload(const std::string& port, std::span<const std::byte> bytes);
  /// Runs the graph at `position`, with `size` as its symbol.
  void launch(size_t position, int64_t size);
  /// These two take the first `rows` along the first dimension.
  void copy(const std::string& to, const std::string& from, int64_t rows);
  void download(const std::string& port, int64_t rows);

  /// Waits for the oldest step, and throws if its data was bad.
  void await();
  /// What the step that was last awaited downloaded. The next call of `step` may overwrite it.
  template <class Element>
  const Element* downloaded(const std::string& port) const {
    return reinterpret_cast<const Element*>(buffers_.at(port).pinned[awaited_].data());
  }

 private:
  struct Buffer {
    int64_t bytes = 0;
    int64_t rowBytes = 0;
    Memory memory;
    std::array<Reserve, 2> pinned;  ///< Steps take turns
  };
  struct Pending {
    uint64_t ticket;
    size_t turn;
  };

  std::byte* pinnedFor(Buffer& buffer, int64_t bytes);

  std::shared_ptr<const Device> device_;
  std::map<std::string, Buffer> buffers_;
  Reserve arena_;
  Flights flights_;
  std::deque<Executor> executors_;
  std::deque<Pending> pending_;
  size_t turn_ = 0, awaited_ = 0;
};

}  // namespace smalti::internal::engine
