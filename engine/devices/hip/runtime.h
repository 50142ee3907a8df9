#pragma once

// AMD's HIP runtime, 6 or 7, opened at run time. No distribution that we build on has the headers
// of either, so the little of its interface that is used is declared here.

#include <array>

#include "engine/devices/common/driver.h"

namespace smalti::internal::engine::hip {

using Status = int;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using Module = struct OpaqueModule*;
using Entry = struct OpaqueFunction*;

constexpr Status success = 0;
constexpr unsigned streamNonBlocking = 1;
constexpr uintptr_t streamPerThread = 2;
constexpr unsigned eventDisableTiming = 2;
constexpr int memcpyDefault = 4;
constexpr int captureThreadLocal = 1;
constexpr int captureRelaxed = 2;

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

struct Runtime : OpenedDriver {
#define SMALTI_DECLARE(name, ...) Status (*name)(__VA_ARGS__) = nullptr;  // NOLINT
  SMALTI_HIP_FUNCTIONS(SMALTI_DECLARE)
#undef SMALTI_DECLARE
  const char* (*hipGetErrorName)(Status) = nullptr;

  int version = 0;  ///< 60342134 for HIP 6.3.42134
  int devices = 0;
};

/// Opens and initialises the runtime, the first time. Throws in a child of the process that did.
const Runtime& runtime();

/// Throws an Internal error that starts with `action`, unless `status` is success.
void check(Status status, std::string_view action);

#define SMALTI_HIP(function, ...)         \
  ::smalti::internal::engine::hip::check( \
      ::smalti::internal::engine::hip::runtime().function(__VA_ARGS__), #function)

inline void exchangeCaptureMode(int& mode) { runtime().hipThreadExchangeStreamCaptureMode(&mode); }
using CaptureMode = ScopedCaptureMode<int, exchangeCaptureMode>;

/// Makes a device this thread's for a scope, and then gives the caller its own back. What it does
/// meanwhile is no part of another thread's stream capture.
class Current {
 public:
  explicit Current(int ordinal) {
    SMALTI_HIP(hipGetDevice, &before_);
    SMALTI_HIP(hipSetDevice, ordinal);
  }
  ~Current() { runtime().hipSetDevice(before_); }
  Current(const Current&) = delete;

 private:
  CaptureMode mode_{captureThreadLocal};
  int before_ = 0;
};

/// Takes ownership of `handle`. Releasing needs no current device, and cannot report a failure.
template <class Object, class Handle>
std::shared_ptr<Object> own(Object* handle, Status (*release)(Handle)) {
  return {handle, [release, owner = ops::Process()](Object* object) {
            if (!owner.isCurrent()) return;
            // A garbage collector may get here in a thread that is capturing.
            const CaptureMode mode(captureRelaxed);
            release(object);
          }};
}

/// For StreamQueue and StreamDevice. A device's ordinal stands for its context.
struct Api {
  using Context = int;
  using Current = hip::Current;
  using Stream = hip::Stream;
  using Event = hip::Event;

  static Stream threadsOwnStream() { return reinterpret_cast<Stream>(streamPerThread); }
  static Owned<Stream> createStream(Context) {
    Stream stream = nullptr;
    SMALTI_HIP(hipStreamCreateWithFlags, &stream, streamNonBlocking);
    return own(stream, runtime().hipStreamDestroy);
  }
  static Owned<Event> createEvent(Context, bool timed) {
    Event event = nullptr;
    SMALTI_HIP(hipEventCreateWithFlags, &event, timed ? 0 : eventDisableTiming);
    return own(event, runtime().hipEventDestroy);
  }
  static void record(Event event, Stream stream) { SMALTI_HIP(hipEventRecord, event, stream); }
  static void waitFor(Stream stream, Event event) {
    SMALTI_HIP(hipStreamWaitEvent, stream, event, 0);
  }
  static void await(Event event) { check(runtime().hipEventSynchronize(event), runningKernels); }
  static void await(Stream stream, std::string_view action = "hipStreamSynchronize") {
    check(runtime().hipStreamSynchronize(stream), action);
  }
  static void awaitDevice() { SMALTI_HIP(hipDeviceSynchronize); }
  static void query(Stream stream) { SMALTI_HIP(hipStreamQuery, stream); }
  static void measureMemory(size_t* free, size_t* total) { SMALTI_HIP(hipMemGetInfo, free, total); }
  static float millisecondsBetween(Event start, Event end) {
    float milliseconds = 0;
    SMALTI_HIP(hipEventElapsedTime, &milliseconds, start, end);
    return milliseconds;
  }
  static void copy(std::byte* to, const std::byte* from, int64_t bytes, Stream stream) {
    SMALTI_HIP(hipMemcpyAsync, to, from, bytes, memcpyDefault, stream);
  }
};

}  // namespace smalti::internal::engine::hip
