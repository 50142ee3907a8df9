#pragma once

// OpenCL's loader of drivers.

#define CL_TARGET_OPENCL_VERSION 210
#include <CL/cl.h>
#include <CL/cl_ext.h>

#include "engine/devices/common/driver.h"

namespace smalti::internal::engine::opencl {

// clang-format off
#define SMALTI_OPENCL_FUNCTIONS(X)                                                                 \
  X(clGetPlatformIDs) X(clGetDeviceIDs) X(clGetDeviceInfo) X(clCreateContext) X(clReleaseContext)  \
  X(clCreateCommandQueueWithProperties) X(clReleaseCommandQueue) X(clFlush) X(clFinish)            \
  X(clCreateBuffer) X(clReleaseMemObject) X(clEnqueueReadBuffer) X(clEnqueueWriteBuffer)           \
  X(clEnqueueCopyBuffer) X(clEnqueueMapBuffer) X(clEnqueueUnmapMemObject)                          \
  X(clCreateProgramWithIL) X(clCreateProgramWithBinary) X(clBuildProgram) X(clReleaseProgram)      \
  X(clGetProgramInfo) X(clGetProgramBuildInfo)                                                     \
  X(clCreateKernel) X(clSetKernelArg) X(clEnqueueNDRangeKernel) X(clReleaseKernel)                 \
  X(clEnqueueMarkerWithWaitList) X(clEnqueueBarrierWithWaitList) X(clWaitForEvents)                \
  X(clReleaseEvent)
// clang-format on

struct Loader : OpenedDriver {
#define SMALTI_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT
  SMALTI_OPENCL_FUNCTIONS(SMALTI_DECLARE)
#undef SMALTI_DECLARE

  /// Of every platform, with those that are CPUs last.
  std::vector<cl_device_id> devices;
};

/// Opens the loader, and through it every driver, the first time. Throws in a child of the process
/// that did.
const Loader& loader();

/// Throws an Internal error that starts with `action`, unless `status` is success.
void check(cl_int status, std::string_view action);

#define SMALTI_OPENCL(function, ...)         \
  ::smalti::internal::engine::opencl::check( \
      ::smalti::internal::engine::opencl::loader().function(__VA_ARGS__), #function)

/// Every object of OpenCL's keeps its context alive.
template <class Handle>
Owned<Handle> own(Handle handle, cl_int (*release)(Handle)) {
  return {handle, [release, owner = ops::Process()](Handle object) {
            if (owner.isCurrent()) release(object);
          }};
}

/// Calls a function whose last parameter is its status, and takes ownership of what it makes.
template <class Handle, class... Parameters, class... Arguments>
Owned<Handle> create(std::string_view action, Handle (*make)(Parameters...),
                     cl_int (*release)(Handle), Arguments... arguments) {
  cl_int status = CL_SUCCESS;
  Handle handle = make(arguments..., &status);
  check(status, action);
  return own(handle, release);
}

/// The bytes of a device's property; none if it does not have that one.
std::string bytesOf(cl_device_id device, cl_device_info property);

inline std::string textOf(cl_device_id device, cl_device_info property) {
  return bytesOf(device, property)
      .c_str();  // NOLINT(readability-redundant-string-cstr): to its end
}

template <class Number>
Number numberOf(cl_device_id device, cl_device_info property) {
  Number number = 0;
  bytesOf(device, property).copy(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

inline bool isCpu(cl_device_id device) {
  return (numberOf<cl_device_type>(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU) != 0;
}

}  // namespace smalti::internal::engine::opencl
