#pragma once

#include "engine/devices/opencl/context.h"

namespace smalti::internal::engine::opencl {

struct LoadedKernel : Function {
  Owned<cl_program> program;
  std::string name;
  /// For each of the Signature's buffers, and its fault word.
  std::vector<bool> written;
};

/// An in-order command queue. A recording's kernels all go on it, whatever their streams: they
/// share the arena, and OpenCL leaves undefined what two queues do to one buffer at once.
std::unique_ptr<Queue> createQueue(const Context& context);

}  // namespace smalti::internal::engine::opencl
