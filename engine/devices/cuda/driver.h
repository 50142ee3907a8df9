#pragma once

// NVIDIA's driver, opened at run time so that one binary also serves machines without it.

#include <cuda.h>

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

#include "ops/support/fork.h"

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

struct Driver {
#define SMALTI_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT
  SMALTI_CUDA_FUNCTIONS(SMALTI_DECLARE)
#undef SMALTI_DECLARE

  int version = 0;  ///< 13000 for CUDA 13.0
  /// Whether the machine simply has no NVIDIA GPU, as opposed to one that cannot be used.
  bool absent = false;
  /// Why there is no driver to call; empty if there is.
  std::string problem;
  ops::Process starter;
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

/// Owns one of the driver's handles, and keeps its context alive.
template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

using Context = Owned<CUcontext>;

Context retainPrimaryContext(CUdevice device);

/// Sets, for a scope, which stream captures forbid this thread to allocate, free or wait. By
/// default any thread's does, and is ruined by the attempt.
class CaptureMode {
 public:
  explicit CaptureMode(CUstreamCaptureMode mode);
  ~CaptureMode();
  CaptureMode(const CaptureMode&) = delete;

 private:
  CUstreamCaptureMode other_;
};

/// Makes a context this thread's for a scope, and then gives the caller its own back. What it does
/// meanwhile is no part of another thread's stream capture.
class Current {
 public:
  explicit Current(const Context& context);
  ~Current();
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
            CUcontext popped = nullptr;
            driver().cuCtxPopCurrent(&popped);
          }};
}

// These two need `context` to be current.
Owned<CUstream> createStream(const Context& context);
Owned<CUevent> createEvent(const Context& context, unsigned flags = CU_EVENT_DISABLE_TIMING);

inline CUdeviceptr devicePointer(const void* address) {
  return reinterpret_cast<CUdeviceptr>(address);
}

}  // namespace smalti::internal::engine::cuda
