#include "engine/devices/opencl/loader.h"

#include <algorithm>
#include <map>

namespace smalti::internal::engine::opencl {
namespace {

/// What `get` lists, when it has said how many there are. A loader without platforms, a platform
/// without devices and one that fails all say so with an error.
template <class Handle, class... Arguments>
std::vector<Handle> listOf(const auto& get, Arguments... arguments) {
  cl_uint count = 0;
  if (get(arguments..., 0, nullptr, &count) != CL_SUCCESS) return {};
  std::vector<Handle> handles(count);
  if (get(arguments..., count, handles.data(), nullptr) != CL_SUCCESS) return {};
  return handles;
}

Loader openLoader() {
  Loader loader;
  void* library = dlopen("libOpenCL.so.1", RTLD_NOW | RTLD_LOCAL);  // Open for good
  if (library == nullptr) {
    loader.problem = fmt::format("there is no OpenCL loader ({})", dlerror());
    return loader;
  }
  constexpr std::string_view lack = "the OpenCL loader lacks {}: it must be for 2.1 or later";
#define SMALTI_FIND(name) loader.find(library, loader.name, #name, lack);
  SMALTI_OPENCL_FUNCTIONS(SMALTI_FIND)
#undef SMALTI_FIND
  if (!loader.problem.empty()) return loader;

  for (cl_platform_id platform : listOf<cl_platform_id>(loader.clGetPlatformIDs)) {
    const auto devices = listOf<cl_device_id>(loader.clGetDeviceIDs, platform, CL_DEVICE_TYPE_ALL);
    loader.devices.insert(loader.devices.end(), devices.begin(), devices.end());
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
