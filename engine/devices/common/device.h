#pragma once

// All that the engine asks of a machine. A device that computes in host memory needs only the
// short list in host_device.h.

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "codegen/target/target.h"
#include "engine/devices/common/launch.h"
#include "ops/support/fork.h"

namespace smalti::internal::codegen {
struct Program;
}

namespace smalti::internal::engine {

/// Every allocation, and every buffer placed inside one, starts on a multiple of this.
constexpr int64_t memoryAlignment = 256;

constexpr int64_t alignUp(int64_t bytes) {
  return (bytes + memoryAlignment - 1) / memoryAlignment * memoryAlignment;
}

/// Owns an allocation, or shares in one. The host may not dereference a discrete device's.
using Memory = std::shared_ptr<std::byte>;

enum class MemoryKind : uint8_t {
  Device,
  Pinned,  ///< Host memory that the device can reach too, at the same address
};

/// A list of launches, made ready to run many times.
class Recording {
 public:
  virtual ~Recording() = default;
  /// Gives one launch other words, blocks and tensor maps for later replays; the rest is as it was.
  virtual void rebind(int position, const Launch& launch) = 0;
  /// Starts the launches on the queue that made this.
  virtual void replay() = 0;
};

/// A caller's own stream: a CUstream, a hipStream_t or a cl_command_queue.
using ForeignStream = void*;

/// Runs work in order, possibly after the call that asked for it has returned. One thread at a
/// time may use it, and it outlives its recordings.
class Queue {
 public:
  virtual ~Queue() = default;
  /// With `stepByStep`, a replay waits for each launch in turn, so that an error can name it.
  virtual std::unique_ptr<Recording> record(std::span<const Launch> launches, bool stepByStep) = 0;
  /// Between any two of device and pinned memory.
  virtual void copy(std::byte* to, const std::byte* from, int64_t bytes) = 0;
  /// Puts what `work` enqueues on `stream`, in order with the queue's earlier and later work.
  virtual void divert(ForeignStream stream, const std::function<void()>& work) = 0;
  /// The seconds that the device spends on what `work` enqueues. Waits for it.
  virtual double time(const std::function<void()>& work) = 0;
  /// Makes later work wait for the work so far of another of the device's queues.
  virtual void follow(Queue& leader) = 0;
  /// Gives the end of the work so far a small number, for `await`, which waits for that point.
  virtual void mark(size_t number) = 0;
  virtual void await(size_t number) = 0;
  /// Waits for all the work so far.
  virtual void finish() = 0;
};

struct CompiledCode {
  std::string bytes;
  std::string warning;  ///< Usually empty
};

using Lowering = std::function<std::string()>;

/// The most that a device can do in a second; zero where that is not known.
struct Ceilings {
  double bytes = 0;
  double float32Operations = 0;
  double float16Operations = 0;
};

/// Every function may be called from several threads at once.
class Device {
 public:
  virtual ~Device() = default;

  /// As `--device` spells it: "cuda:0".
  virtual std::string name() const = 0;
  virtual const codegen::Target& target() const = 0;
  virtual Ceilings ceilings() const { return {}; }

  /// Tells what `compile` makes from what other devices make for the same target, in the disk
  /// cache. Empty if it should not be cached.
  virtual std::string codeFormat() const { return name(); }
  /// `lower` gives what the back end makes of the program for this target, which a device may take
  /// further. So a device needs no back end of its own.
  virtual CompiledCode compile(const codegen::Program&, const Lowering& lower) const {
    return {lower()};
  }
  /// `code` is what `compile` made, perhaps in another process.
  virtual std::shared_ptr<const Function> load(std::string_view code,
                                               const Linkage& linkage) const = 0;

  /// Whether its memory is the host's.
  virtual bool usesHostMemory() const = 0;
  /// Whether kernels take any host memory in place, as some integrated GPUs' do.
  virtual bool reachesHostMemory() const { return usesHostMemory(); }
  /// Whether they take at least pinned memory so, as every integrated GPU's do.
  virtual bool isIntegrated() const { return reachesHostMemory(); }
  /// The most bytes that one allocation may have, however many are free.
  virtual int64_t largestAllocation() const { return INT64_MAX; }
  /// With no defined contents.
  virtual Memory allocate(int64_t bytes, MemoryKind kind) const = 0;
  /// Between any two of host and device memory; done when it returns. Not ordered with any queue.
  virtual void copy(std::byte* to, const std::byte* from, int64_t bytes) const = 0;
  /// The bytes of its own memory that the driver has handed out, to anyone.
  virtual std::optional<int64_t> bytesInUse() const { return std::nullopt; }
  /// The error, such as an illegal address in any library's kernel, after which the device can run
  /// nothing more in this process; empty while it works. Waits for no kernel.
  virtual std::string failure() const { return {}; }

  /// Throws in a forked child that cannot use it. Its other functions do too, but that child may
  /// not touch its pinned memory either.
  virtual void checkProcess() const {}
  /// Waits for all that this process has given it, on any stream.
  virtual void finish() const {}
  /// Waits for one stream of the caller's.
  virtual void await(ForeignStream stream) const;

  /// The device outlives it.
  virtual std::unique_ptr<Queue> createQueue() const = 0;
};

Linkage linkageOf(const codegen::Program& program, const codegen::Target& target,
                  int64_t localBytes = 0);

/// No GPU's driver works in the child of the process that started it, so this throws there.
void checkDriversProcess(std::string_view driver, ops::Process starter);

}  // namespace smalti::internal::engine
