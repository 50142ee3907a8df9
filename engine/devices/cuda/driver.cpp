#include "engine/devices/cuda/driver.h"

#include <atomic>

namespace smalti::internal::engine::cuda {
namespace {

std::string describe(const Driver& driver, CUresult result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (driver.cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      driver.cuGetErrorString(result, &meaning) != CUDA_SUCCESS) {
    return fmt::format("CUDA error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", name, meaning);
}

Driver openLibrary() {
  Driver driver;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);  // Open for good
  if (library == nullptr) {
    driver.absent = true;
    driver.problem = fmt::format("there is no NVIDIA driver ({})", dlerror());
    return driver;
  }
  constexpr std::string_view lack = "the NVIDIA driver lacks {}: it must be 570 or later";
#define SMALTI_SPELL(name) #name
#define SMALTI_FIND(name) driver.find(library, driver.name, SMALTI_SPELL(name), lack);
  SMALTI_CUDA_FUNCTIONS(SMALTI_FIND)
#undef SMALTI_FIND
#undef SMALTI_SPELL
  if (driver.problem.empty()) driver.cuDriverGetVersion(&driver.version);
  return driver;
}

std::atomic<bool> triedToStart = false;

Driver start(Driver driver) {
  triedToStart = true;
  driver.starter = {};
  const CUresult result = driver.problem.empty() ? driver.cuInit(0) : CUDA_SUCCESS;
  if (result != CUDA_SUCCESS) {
    driver.absent = result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY;
    driver.problem = "the NVIDIA driver did not start: " + describe(driver, result);
  }
  if (result == CUDA_ERROR_NOT_INITIALIZED)
    driver.problem += ", as happens in a process forked from one that had started CUDA";
  return driver;
}

}  // namespace

const Driver& library() {
  static const Driver& opened = *new Driver(openLibrary());
  return opened;
}

const Driver& driver() {
  // Never destroyed, since a user's static Model may release its handles later than we would.
  static const Driver& started = *new Driver(start(library()));
  if (started.problem.empty()) checkDriversProcess("CUDA", started.starter);
  return started;
}

bool awaitsStart() {
  int count = 0;
  return !triedToStart && library().problem.empty() &&
         library().cuDeviceGetCount(&count) == CUDA_ERROR_NOT_INITIALIZED;
}

std::string toString(CUresult result) { return describe(driver(), result); }

void check(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS) ops::internalError("{}: {}", action, toString(result));
}

Context retainPrimaryContext(CUdevice device) {
  CUcontext context = nullptr;
  SMALTI_CUDA(cuDevicePrimaryCtxRetain, &context, device);
  return {context, [device, owner = ops::Process()](CUcontext) {
            if (owner.isCurrent()) driver().cuDevicePrimaryCtxRelease(device);
          }};
}

}  // namespace smalti::internal::engine::cuda
