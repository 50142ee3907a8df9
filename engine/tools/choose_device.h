#pragma once

// What `--device auto` decides once it has a model and the best of the machine's devices.

#include "engine/compiler/saved/saved_engine.h"

namespace smalti::internal::engine {

struct DeviceChoice {
  bool takesCpu;
  std::string reason;
};

/// Between `gpu` and a CPU with the target `cpu`, by estimates of one run from host memory to host
/// memory. A dimension counts at its limit or, without one, as 1 if it is an input's first and else
/// as 128.
DeviceChoice chooseDevice(const Source& source, const codegen::Target& cpu, const Device& gpu);

/// If the source's device is a GPU on which its model would fail or be slower, puts a CPU of
/// `threads` in its place. Says why it has the device that it then has.
std::string settleDevice(Source& source, int threads);

}  // namespace smalti::internal::engine
