#pragma once

#include <cuda.h>

#include "engine/devices/common/driver.h"

namespace smalti::internal::engine::cuda {

// cuda.h's macros turn these names into the versioned ones that the library exports.
// clang-format off
#define SMALTI_CUDA_FUNCTIONS(X)                                                                  \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuGetErrorString)                           \
  X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute)                   \
  X(cuDeviceTotalMem) X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease)                    \
  X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxSynchronize)                                      \
  X(cuMemAlloc) X(cuMemFree) X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemGetInfo) X(cuMemcpyAsync)  \
  X(cuLinkCreate) X(cuLinkAddData) X(cuLinkComplete) X(cuLinkDestroy)                             \
  X(cuModuleLoadDataEx) X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncSetAttribute)            \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamQuery) X(cuStreamSynchronize)                    \
  X(cuStreamWaitEvent) X(cuThreadExchangeStreamCaptureMode) X(cuLaunchKernelEx)                   \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventSynchronize) X(cuEventElapsedTime) \
  X(cuGraphCreate) X(cuGraphAddKernelNode) X(cuGraphKernelNodeSetAttribute)                       \
  X(cuGraphAddDependencies) X(cuGraphDestroy) X(cuGraphInstantiate) X(cuGraphLaunch)              \
  X(cuGraphExecKernelNodeSetParams) X(cuGraphExecDestroy)                                         \
  X(cuTensorMapEncodeTiled) X(cuTensorMapEncodeIm2col)
// clang-format on

struct Driver : OpenedDriver {
#define SMALTI_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT
  SMALTI_CUDA_FUNCTIONS(SMALTI_DECLARE)
#undef SMALTI_DECLARE

  int version = 0;  ///< 13000 for CUDA 13.0
};

/// Opens the driver, the first time, and does not start it.
const Driver& library();
/// Starts it too. Throws in a child of the process that did.
const Driver& driver();
/// Whether there is a driver that nothing in this process has started or, of ours, tried to.
bool awaitsStart();

/// "CUDA_ERROR_OUT_OF_MEMORY (out of memory)"
std::string toString(CUresult result);

/// Throws an Internal error that starts with `action`, unless `result` is success.
void check(CUresult result, std::string_view action);

/// Calls a function of the driver and checks its result.
#define SMALTI_CUDA(function, ...)         \
  ::smalti::internal::engine::cuda::check( \
      ::smalti::internal::engine::cuda::driver().function(__VA_ARGS__), #function)

using Context = Owned<CUcontext>;

Context retainPrimaryContext(CUdevice device);

inline void exchangeCaptureMode(CUstreamCaptureMode& mode) {
  driver().cuThreadExchangeStreamCaptureMode(&mode);
}
using CaptureMode = ScopedCaptureMode<CUstreamCaptureMode, exchangeCaptureMode>;

inline void popContext() {
  CUcontext popped = nullptr;
  driver().cuCtxPopCurrent(&popped);
}

/// Makes a context this thread's for a scope, and then gives the caller its own back. What it does
/// meanwhile is no part of another thread's stream capture.
class Current {
 public:
  explicit Current(const Context& context) { SMALTI_CUDA(cuCtxPushCurrent, context.get()); }
  ~Current() { popContext(); }
  Current(const Current&) = delete;

 private:
  CaptureMode mode_{CU_STREAM_CAPTURE_MODE_THREAD_LOCAL};
};

/// Takes ownership of `handle`. Releasing cannot report a failure; one that matters is sticky, and
/// the next call in the context reports it.
template <class Object, class Release>
std::shared_ptr<Object> own(const Context& context, Object* handle, Release release) {
  return {handle, [context, release, owner = ops::Process()](Object* object) {
            if (!owner.isCurrent()) return;
            // A garbage collector may get here in a thread that is capturing.
            const CaptureMode mode(CU_STREAM_CAPTURE_MODE_RELAXED);
            if (driver().cuCtxPushCurrent(context.get()) != CUDA_SUCCESS) return;
            release(object);
            popContext();
          }};
}

inline CUdeviceptr devicePointer(const void* address) {
  return reinterpret_cast<CUdeviceptr>(address);
}

/// For StreamQueue and StreamDevice.
struct Api {
  using Context = cuda::Context;
  using Current = cuda::Current;
  using Stream = CUstream;
  using Event = CUevent;

  static Stream threadsOwnStream() { return CU_STREAM_PER_THREAD; }
  static Owned<Stream> createStream(const Context& context) {
    Stream stream = nullptr;
    SMALTI_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    return own(context, stream, driver().cuStreamDestroy);
  }
  static Owned<Event> createEvent(const Context& context, bool timed) {
    Event event = nullptr;
    SMALTI_CUDA(cuEventCreate, &event, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
    return own(context, event, driver().cuEventDestroy);
  }
  static void record(Event event, Stream stream) { SMALTI_CUDA(cuEventRecord, event, stream); }
  static void waitFor(Stream stream, Event event) {
    SMALTI_CUDA(cuStreamWaitEvent, stream, event, 0);
  }
  static void await(Event event) { check(driver().cuEventSynchronize(event), runningKernels); }
  static void await(Stream stream, std::string_view action = "cuStreamSynchronize") {
    check(driver().cuStreamSynchronize(stream), action);
  }
  static void awaitDevice() { SMALTI_CUDA(cuCtxSynchronize); }
  static void query(Stream stream) { SMALTI_CUDA(cuStreamQuery, stream); }
  static void measureMemory(size_t* free, size_t* total) { SMALTI_CUDA(cuMemGetInfo, free, total); }
  static float millisecondsBetween(Event start, Event end) {
    float milliseconds = 0;
    SMALTI_CUDA(cuEventElapsedTime, &milliseconds, start, end);
    return milliseconds;
  }
  static void copy(std::byte* to, const std::byte* from, int64_t bytes, Stream stream) {
    SMALTI_CUDA(cuMemcpyAsync, devicePointer(to), devicePointer(from), bytes, stream);
  }
};

}  // namespace smalti::internal::engine::cuda
