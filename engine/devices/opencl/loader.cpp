#include "engine/devices/opencl/loader.h"

#include <dlfcn.h>

#include <algorithm>
#include <map>

#include "engine/devices/common/device.h"
#include "ops/support/error.h"

namespace smalti::internal::engine::opencl {
namespace {

/// A platform without devices, or one that fails, says so with an error.
void addDevices(Loader& loader, cl_platform_id platform) {
  cl_uint count = 0;
  if (loader.clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 0, nullptr, &count) != CL_SUCCESS) return;
  std::vector<cl_device_id> devices(count);
  if (loader.clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, count, devices.data(), nullptr) ==
      CL_SUCCESS) {
    loader.devices.insert(loader.devices.end(), devices.begin(), devices.end());
  }
}

Loader openLoader() {
  Loader loader;
  void* library = dlopen("libOpenCL.so.1", RTLD_NOW | RTLD_LOCAL);  // Open for good
  if (library == nullptr) {
    loader.problem = fmt::format("there is no OpenCL loader ({})", dlerror());
    return loader;
  }
  const auto find = [&](const char* name) {
    void* function = dlsym(library, name);
    if (function == nullptr)
      loader.problem = fmt::format("the OpenCL loader lacks {}: it must be for 2.1 or later", name);
    return function;
  };
#define SMALTI_FIND(name) loader.name = reinterpret_cast<decltype(loader.name)>(find(#name));
  SMALTI_OPENCL_FUNCTIONS(SMALTI_FIND)
#undef SMALTI_FIND
  if (!loader.problem.empty()) return loader;

  cl_uint count = 0;
  if (loader.clGetPlatformIDs(0, nullptr, &count) == CL_SUCCESS && count > 0) {
    std::vector<cl_platform_id> platforms(count);
    loader.clGetPlatformIDs(count, platforms.data(), nullptr);
    for (cl_platform_id platform : platforms) addDevices(loader, platform);
  }
  std::stable_partition(loader.devices.begin(), loader.devices.end(), [&](cl_device_id device) {
    cl_device_type type = 0;
    loader.clGetDeviceInfo(device, CL_DEVICE_TYPE, sizeof type, &type, nullptr);
    return (type & CL_DEVICE_TYPE_CPU) == 0;
  });
  if (loader.devices.empty()) loader.problem = "no OpenCL driver has a device";
  return loader;
}

}  // namespace

const Loader& loader() {
  // Never destroyed, since a user's static Model may release its handles later than we would.
  static const Loader& opened = *new Loader(openLoader());
  if (opened.problem.empty()) checkDriversProcess("OpenCL", opened.starter);
  return opened;
}

void check(cl_int status, std::string_view action) {
  if (status == CL_SUCCESS) return;
  const std::map<cl_int, const char*> meanings = {
      {CL_MEM_OBJECT_ALLOCATION_FAILURE, "out of memory"},
      {CL_OUT_OF_RESOURCES, "out of resources"},
      {CL_OUT_OF_HOST_MEMORY, "out of host memory"},
      {CL_BUILD_PROGRAM_FAILURE, "the driver's compiler failed"},
      {CL_INVALID_BINARY, "invalid binary"},
      {CL_INVALID_WORK_GROUP_SIZE, "too many threads in a block"}};
  const auto meaning = meanings.find(status);
  ops::internalError("{}: OpenCL error {}{}", action, status,
                     meaning == meanings.end() ? "" : fmt::format(" ({})", meaning->second));
}

std::string bytesOf(cl_device_id device, cl_device_info property) {
  size_t size = 0;
  if (loader().clGetDeviceInfo(device, property, 0, nullptr, &size) != CL_SUCCESS) return {};
  std::string bytes(size, '\0');
  if (size > 0) SMALTI_OPENCL(clGetDeviceInfo, device, property, size, bytes.data(), nullptr);
  return bytes;
}

}  // namespace smalti::internal::engine::opencl
