#pragma once

// AMD's HIP runtime, 6 or 7, opened at run time. No distribution that we build on has the headers
// of either, so the little of its interface that is used is declared here.

#include <array>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "ops/support/fork.h"

namespace smalti::internal::engine::hip {

using Status = int;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using Module = struct OpaqueModule*;
using Entry = struct OpaqueFunction*;

constexpr Status success = 0;

/// hipDeviceProp_tR0600.
struct Properties {
  std::array<char, 256> name;
  std::array<std::byte, 32> identifiers;
  size_t globalBytes;
  size_t sharedBytes;
  std::array<std::byte, 84> limits;
  int smCount;
  int hasTimeLimit;
  int integrated;
  std::array<std::byte, 272> textureLimits;
  int pageableMemoryAccess;
  std::array<std::byte, 484> abilities;
  std::array<char, 256> architecture;  ///< With its features: "gfx942:sramecc+:xnack-"
  std::array<std::byte, 56> rest;
};
static_assert(offsetof(Properties, smCount) == 388 &&
              offsetof(Properties, pageableMemoryAccess) == 672 &&
              offsetof(Properties, architecture) == 1160 && sizeof(Properties) == 1472);

// clang-format off
#define SMALTI_HIP_FUNCTIONS(X)                                                                    \
  X(hipInit, unsigned) X(hipRuntimeGetVersion, int*) X(hipGetDeviceCount, int*)                    \
  X(hipGetDevicePropertiesR0600, Properties*, int) X(hipGetDevice, int*) X(hipSetDevice, int)      \
  X(hipMalloc, void**, size_t) X(hipFree, void*) X(hipMemGetInfo, size_t*, size_t*)                \
  X(hipHostMalloc, void**, size_t, unsigned) X(hipHostFree, void*)                                 \
  X(hipMemcpyAsync, void*, const void*, size_t, int, Stream)                                       \
  X(hipModuleLoadData, Module*, const void*) X(hipModuleUnload, Module)                            \
  X(hipModuleGetFunction, Entry*, Module, const char*)                                             \
  X(hipModuleLaunchKernel, Entry, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
    unsigned, Stream, void**, void**)                                                              \
  X(hipStreamCreateWithFlags, Stream*, unsigned) X(hipStreamDestroy, Stream)                       \
  X(hipStreamSynchronize, Stream) X(hipStreamWaitEvent, Stream, Event, unsigned)                   \
  X(hipEventCreateWithFlags, Event*, unsigned) X(hipEventDestroy, Event)                           \
  X(hipEventRecord, Event, Stream) X(hipEventSynchronize, Event)                                   \
  X(hipEventElapsedTime, float*, Event, Event) X(hipStreamQuery, Stream)                           \
  X(hipThreadExchangeStreamCaptureMode, int*) X(hipDeviceSynchronize, void)
// clang-format on

struct Runtime {
#define SMALTI_DECLARE(name, ...) Status (*name)(__VA_ARGS__) = nullptr;  // NOLINT
  SMALTI_HIP_FUNCTIONS(SMALTI_DECLARE)
#undef SMALTI_DECLARE
  const char* (*hipGetErrorName)(Status) = nullptr;

  int version = 0;  ///< 60342134 for HIP 6.3.42134
  int devices = 0;
  /// Whether the machine simply has no AMD GPU, as opposed to one that cannot be used.
  bool absent = false;
  /// Why there is no device; empty if there is.
  std::string problem;
  ops::Process starter;
};

/// Opens and initialises the runtime, the first time. Throws in a child of the process that did.
const Runtime& runtime();

/// Throws an Internal error that starts with `action`, unless `status` is success.
void check(Status status, std::string_view action);

#define SMALTI_HIP(function, ...)         \
  ::smalti::internal::engine::hip::check( \
      ::smalti::internal::engine::hip::runtime().function(__VA_ARGS__), #function)

/// Sets, for a scope, which stream captures forbid this thread to allocate, free or wait. By
/// default any thread's does, and is ruined by the attempt.
class CaptureMode {
 public:
  static constexpr int threadLocal = 1;
  static constexpr int relaxed = 2;

  explicit CaptureMode(int mode);
  ~CaptureMode();
  CaptureMode(const CaptureMode&) = delete;

 private:
  int other_;
};

/// Makes a device this thread's for a scope, and then gives the caller its own back. What it does
/// meanwhile is no part of another thread's stream capture.
class Current {
 public:
  explicit Current(int ordinal);
  ~Current();
  Current(const Current&) = delete;

 private:
  CaptureMode mode_{CaptureMode::threadLocal};
  int before_ = 0;
};

/// Takes ownership of `handle`. Releasing needs no current device, and cannot report a failure.
template <class Object, class Handle>
std::shared_ptr<Object> own(Object* handle, Status (*release)(Handle)) {
  return {handle, [release, owner = ops::Process()](Object* object) {
            if (!owner.isCurrent()) return;
            // A garbage collector may get here in a thread that is capturing.
            const CaptureMode mode(CaptureMode::relaxed);
            release(object);
          }};
}

/// For StreamQueue. A device's ordinal stands for its context.
struct Api {
  using Context = int;
  using Current = hip::Current;
  using Stream = hip::Stream;
  using Event = hip::Event;

  static std::shared_ptr<OpaqueStream> createStream(Context);
  static std::shared_ptr<OpaqueEvent> createEvent(Context, bool timed);
  static void record(Event event, Stream stream);
  static void waitFor(Stream stream, Event event);
  static void await(Event event);
  static void await(Stream stream);
  static float millisecondsBetween(Event start, Event end);
  static void copy(std::byte* to, const std::byte* from, int64_t bytes, Stream stream);
};

}  // namespace smalti::internal::engine::hip
