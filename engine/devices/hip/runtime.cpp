#include "engine/devices/hip/runtime.h"

#include <dlfcn.h>

#include <cstdlib>

#include "engine/devices/common/stream_queue.h"
#include "ops/support/error.h"

namespace smalti::internal::engine::hip {
namespace {

constexpr unsigned streamNonBlocking = 1;
constexpr unsigned eventDisableTiming = 2;
constexpr int memcpyDefault = 4;
constexpr Status noDevice = 100;
constexpr Status invalidDevice = 101;

/// One that the process already has comes first, such as PyTorch's own: its streams and memory
/// mean nothing to another. ROCm's packages do not always tell the loader of their folder.
void* openLibrary() {
  const char* root = std::getenv("ROCM_PATH");
  const std::pair<std::string, int> places[] = {
      {"", RTLD_NOLOAD}, {"", 0}, {fmt::format("{}/lib/", root ? root : "/opt/rocm"), 0}};
  for (const auto& [folder, flag] : places) {
    for (const char* name : {"libamdhip64.so.7", "libamdhip64.so.6"}) {
      if (void* library = dlopen((folder + name).c_str(), RTLD_NOW | RTLD_LOCAL | flag))
        return library;  // Open for good
    }
  }
  return nullptr;
}

Runtime openRuntime() {
  Runtime runtime;
  void* library = openLibrary();
  if (library == nullptr) {
    runtime.absent = true;
    runtime.problem = "there is no HIP runtime (libamdhip64.so.6 or 7, from ROCm 6 or later)";
    return runtime;
  }
  const auto find = [&](const char* name) {
    void* function = dlsym(library, name);
    if (function == nullptr) runtime.problem = fmt::format("the HIP runtime lacks {}", name);
    return function;
  };
#define SMALTI_FIND(name, ...) runtime.name = reinterpret_cast<decltype(runtime.name)>(find(#name));
  SMALTI_HIP_FUNCTIONS(SMALTI_FIND)
  SMALTI_FIND(hipGetErrorName)
#undef SMALTI_FIND
  if (!runtime.problem.empty()) return runtime;

  Status status = runtime.hipInit(0);
  if (status == success) status = runtime.hipRuntimeGetVersion(&runtime.version);
  if (status == success) status = runtime.hipGetDeviceCount(&runtime.devices);
  if (status != success) {
    runtime.devices = 0;
    runtime.absent = status == noDevice || status == invalidDevice;
    runtime.problem =
        fmt::format("the HIP runtime did not start: {}", runtime.hipGetErrorName(status));
  }
  return runtime;
}

}  // namespace

const Runtime& runtime() {
  // Never destroyed, since a user's static Model may release its handles later than we would.
  static const Runtime& opened = *new Runtime(openRuntime());
  if (opened.problem.empty()) checkDriversProcess("HIP", opened.starter);
  return opened;
}

void check(Status status, std::string_view action) {
  if (status != success) ops::internalError("{}: {}", action, runtime().hipGetErrorName(status));
}

CaptureMode::CaptureMode(int mode) : other_(mode) {
  runtime().hipThreadExchangeStreamCaptureMode(&other_);
}

CaptureMode::~CaptureMode() { runtime().hipThreadExchangeStreamCaptureMode(&other_); }

Current::Current(int ordinal) {
  SMALTI_HIP(hipGetDevice, &before_);
  SMALTI_HIP(hipSetDevice, ordinal);
}

Current::~Current() { runtime().hipSetDevice(before_); }

std::shared_ptr<OpaqueStream> Api::createStream(Context) {
  Stream stream = nullptr;
  SMALTI_HIP(hipStreamCreateWithFlags, &stream, streamNonBlocking);
  return own(stream, runtime().hipStreamDestroy);
}

std::shared_ptr<OpaqueEvent> Api::createEvent(Context, bool timed) {
  Event event = nullptr;
  SMALTI_HIP(hipEventCreateWithFlags, &event, timed ? 0 : eventDisableTiming);
  return own(event, runtime().hipEventDestroy);
}

void Api::record(Event event, Stream stream) { SMALTI_HIP(hipEventRecord, event, stream); }
void Api::waitFor(Stream stream, Event event) { SMALTI_HIP(hipStreamWaitEvent, stream, event, 0); }
void Api::await(Event event) { check(runtime().hipEventSynchronize(event), runningKernels); }
void Api::await(Stream stream) { check(runtime().hipStreamSynchronize(stream), runningKernels); }

float Api::millisecondsBetween(Event start, Event end) {
  float milliseconds = 0;
  SMALTI_HIP(hipEventElapsedTime, &milliseconds, start, end);
  return milliseconds;
}

void Api::copy(std::byte* to, const std::byte* from, int64_t bytes, Stream stream) {
  SMALTI_HIP(hipMemcpyAsync, to, from, bytes, memcpyDefault, stream);
}

}  // namespace smalti::internal::engine::hip
