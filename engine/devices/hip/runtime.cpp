#include "engine/devices/hip/runtime.h"

#include <cstdlib>

namespace smalti::internal::engine::hip {
namespace {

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
#define SMALTI_FIND(name, ...) \
  runtime.find(library, runtime.name, #name, "the HIP runtime lacks {}");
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

}  // namespace smalti::internal::engine::hip
