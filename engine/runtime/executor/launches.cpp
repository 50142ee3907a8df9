#include "engine/runtime/executor/launches.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

BoundTensorMap bindTensorMap(const codegen::TensorMap& map, const codegen::Signature& signature,
                             const SymbolValues& symbols) {
  const auto buffer = std::ranges::find(signature.buffers, map.view.buffer);
  SMALTI_CHECK(buffer != signature.buffers.end());
  // A map cannot be empty. Nothing is fetched from the operands of a sum without terms.
  std::vector<int64_t> extents = evaluate(map.view.extents, symbols);
  std::ranges::replace(extents, 0, 1);
  return {.type = map.type,
          .word = static_cast<int>(buffer - signature.buffers.begin()),
          .offset = evaluate(map.view.offset, symbols),
          .extents = std::move(extents),
          .strides = evaluate(map.view.strides, symbols),
          .swizzleBytes = map.swizzleBytes,
          .box = map.box,
          .lowerCorner = evaluate(map.lowerCorner, symbols),
          .upperCorner = evaluate(map.upperCorner, symbols),
          .windowStrides = map.windowStrides,
          .rounds = map.rounds};
}

std::vector<Launch> chainOf(Launch launch, int length) {
  launch.stream = 0;
  launch.after.clear();
  return std::vector<Launch>(length, launch);
}

}  // namespace

Launch makeLaunch(const KernelCode& kernel, const Step& step, const SymbolValues& symbols,
                  const Addresses& addresses, codegen::Fault* fault) {
  Launch launch{
      .function = kernel.function,
      .label = kernel.linkage.name + " for " + kernel.origins,
      .blocks = evaluate(kernel.geometry.blocks, symbols),
      .threads = kernel.geometry.threads,
      .cluster = kernel.geometry.cluster,
      .localBytes = kernel.geometry.localBytes,
      .words = std::vector<uint64_t>(kernel.signature.buffers.size() + kernel.signature.faults),
      .work = step.work,
      .stream = step.stream,
      .after = step.after,
      .startsEarly = kernel.geometry.startsEarly};
  for (const KernelCode::Argument& argument : kernel.arguments)
    launch.bufferBytes.push_back(evaluate(argument.bytes, symbols));
  bindAddresses(launch, kernel, addresses, fault);
  for (const Expr& value : kernel.signature.values)
    launch.words.push_back(evaluate(value, symbols));
  for (const codegen::TensorMap& map : kernel.geometry.tensorMaps) {
    launch.tensorMaps.push_back(bindTensorMap(map, kernel.signature, symbols));
  }
  return launch;
}

bool bindSizes(Launch& launch, const KernelCode& kernel, const SymbolValues& symbols) {
  const codegen::Signature& signature = kernel.signature;
  const codegen::Geometry& geometry = kernel.geometry;
  if (signature.symbols.empty() && geometry.blocks.integer() && geometry.tensorMaps.empty())
    return false;
  launch.blocks = evaluate(geometry.blocks, symbols);
  auto word = launch.words.end() - std::ssize(signature.symbols);
  for (const Expr& value : signature.values) *word++ = evaluate(value, symbols);
  for (size_t i = 0; i < signature.buffers.size(); ++i) {
    const KernelCode::Argument& argument = kernel.arguments[i];
    if (!argument.constant) launch.bufferBytes[i] = evaluate(argument.bytes, symbols);
  }
  bool changed = !signature.symbols.empty() || !geometry.blocks.integer();
  for (size_t i = 0; i < geometry.tensorMaps.size(); ++i) {
    const BoundTensorMap map = bindTensorMap(geometry.tensorMaps[i], signature, symbols);
    const BoundTensorMap old = std::exchange(launch.tensorMaps[i], map);
    changed |= std::tie(old.offset, old.extents, old.strides, old.lowerCorner, old.upperCorner) !=
               std::tie(map.offset, map.extents, map.strides, map.lowerCorner, map.upperCorner);
  }
  return changed;
}

bool bindAddresses(Launch& launch, const KernelCode& kernel, const Addresses& addresses,
                   codegen::Fault* fault) {
  bool changed = false;
  size_t position = 0;
  const auto put = [&](const void* address) {
    SMALTI_CHECK(address != nullptr);
    const auto word = reinterpret_cast<uint64_t>(address);
    changed |= std::exchange(launch.words[position++], word) != word;
  };
  for (const KernelCode::Argument& argument : kernel.arguments)
    put(argument.constant ? argument.constant.get() : addresses[argument.value]);
  if (kernel.signature.faults) put(fault);
  return changed;
}

void Workbench::run(const Launch& launch) const {
  queue.record(chainOf(launch, 1), true)->replay();
}

double Workbench::time(const Launch& launch) const {
  // A short kernel is timed in a chain, which spreads the cost of starting and of the clock.
  constexpr double chainSeconds = 1e-3;
  constexpr double longestChain = 20;
  run(launch);
  const double once = queue.time([&] { run(launch); });
  const int length = static_cast<int>(std::clamp(chainSeconds / once, 1.0, longestChain));
  const std::unique_ptr<Recording> chain = queue.record(chainOf(launch, length), false);

  std::array<double, 5> rounds{};
  for (double& seconds : rounds) {
    // A GPU is kept busy while the host enqueues, or the clock would count the host's time.
    if (device.target().isGpu()) chain->replay();
    seconds = queue.time([&] { chain->replay(); }) / length;
  }
  std::ranges::sort(rounds);
  return rounds[rounds.size() / 2];
}

}  // namespace smalti::internal::engine
