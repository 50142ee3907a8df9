#include "engine/generation/device_graphs.h"

namespace smalti::internal::engine {

GraphUse DeviceGraphs::useOn(const codegen::Target& target) {
  // Tensor cores take 8 tokens or 16 with 4-bit weights, and the first is a fifth faster.
  return {.compilesAhead = true,
          .isAlone = true,
          .plansPerBucket = true,
          .doublesFrom = target.isGpu() ? 4 : usualDoubling};
}

DeviceGraphs::DeviceGraphs(const std::vector<std::shared_ptr<const LoadedGraph>>& graphs,
                           const Loader& loader)
    : device_(loader.device), flights_(*device_, nullptr) {
  for (const auto& code : graphs) {
    const Graph& graph = code->graph();
    for (const auto* ports : {&graph.inputs, &graph.outputs}) {
      for (const Port& port : *ports) {
        const Value& value = graph[port.value];
        Buffer& buffer = buffers_[port.name];
        buffer.bytes =
            std::max(buffer.bytes, product(value.shape).bounds().high * bytesOf(value.type));
        buffer.rowBytes =
            product(std::span(value.shape).subspan(1)).bounds().high * bytesOf(value.type);
      }
    }
    executors_.emplace_back(code, flights_, arena_, loader.settings.stepByStep);
  }
  for (auto& [name, buffer] : buffers_) {
    buffer.memory = inContext(
        name, [&] { return device_->allocate(alignUp(buffer.bytes), MemoryKind::Device); });
  }
  for (Executor& executor : executors_) {
    const Graph& graph = executor.code().graph();
    const auto placeOf = [&](const Port& port) { return buffers_.at(port.name).memory.get(); };
    std::ranges::transform(graph.inputs, executor.inputPlaces().begin(), placeOf);
    std::ranges::transform(graph.outputs, executor.outputPlaces().begin(), placeOf);
  }
}

DeviceGraphs::~DeviceGraphs() {
  try {
    flights_.queue().finish();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is nobody left to tell
  }
}

void DeviceGraphs::step(const std::function<void()>& work) {
  SMALTI_CHECK(pending_.size() < 2);
  turn_ = pending_.empty() ? 0 : 1 - pending_.back().turn;
  flights_.begin(Flights::Manner::Submitted);
  try {
    work();
    flights_.queue().mark(turn_);
  } catch (...) {
    flights_.queue().finish();  // It may be reading this turn's pinned memory
    flights_.abandon();
    throw;
  }
  pending_.push_back({flights_.submitted(), turn_});
}

std::byte* DeviceGraphs::pinnedFor(Buffer& buffer, int64_t bytes) {
  SMALTI_CHECK(bytes <= buffer.bytes);
  return buffer.pinned[turn_].atLeast(bytes, *device_, MemoryKind::Pinned, flights_.queue());
}

void DeviceGraphs::upload(const std::string& port, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  Buffer& buffer = buffers_.at(port);
  std::byte* pinned = pinnedFor(buffer, std::ssize(bytes));
  std::ranges::copy(bytes, pinned);
  flights_.queue().copy(buffer.memory.get(), pinned, std::ssize(bytes));
}

void DeviceGraphs::launch(size_t position, int64_t size) {
  Executor& executor = executors_[position];
  const Graph& graph = executor.code().graph();
  const Shapes shapes = mapped(graph.inputs, [&](const Port& port) {
    return mapped(graph[port.value].shape,
                  [&](const Expr& it) { return it.integer().value_or(size); });
  });
  std::vector<TensorView> inputs;
  for (const Port& port : graph.inputs)
    inputs.push_back({graph[port.value].type, shapes[inputs.size()], nullptr, true});
  executor.select(inputs);
  executor.stage();
  executor.replay();
}

void DeviceGraphs::copy(const std::string& to, const std::string& from, int64_t rows) {
  const Buffer &source = buffers_.at(from), &destination = buffers_.at(to);
  SMALTI_CHECK(rows * source.rowBytes <= std::min(source.bytes, destination.bytes));
  flights_.queue().copy(destination.memory.get(), source.memory.get(), rows * source.rowBytes);
}

void DeviceGraphs::download(const std::string& port, int64_t rows) {
  Buffer& buffer = buffers_.at(port);
  const int64_t bytes = rows * buffer.rowBytes;
  flights_.queue().copy(pinnedFor(buffer, bytes), buffer.memory.get(), bytes);
}

void DeviceGraphs::await() {
  const Pending oldest = pending_.front();
  pending_.pop_front();
  awaited_ = oldest.turn;
  flights_.queue().await(oldest.turn);
  flights_.wait(oldest.ticket);
}

}  // namespace smalti::internal::engine
