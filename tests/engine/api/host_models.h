#pragma once

// Models of each kind that a host's tests go through, and the devices to run them on.

#include <smalti/tools.h>

#include "small_models.h"

namespace smalti {

/// The CPU, and the first GPU if there is one.
inline std::vector<std::string> cpuAndGpu() {
  for (const DeviceInfo& device : listDevices()) {
    if (!device.isCpu && device.obstacle.empty()) return {"cpu", device.name};
  }
  return {"cpu"};
}

inline Model modelOn(const std::string& device, const std::string& text, Options options = {}) {
  options.device = device;
  if (options.threads == 0) options.threads = 2;
  return Model::load(ModelFile().write(text), options);
}

inline Tensor filled(const Shape& shape, float value) {
  const Tensor tensor(ElementType::Float32, shape);
  std::ranges::fill(tensor.as<float>(), value);
  return tensor;
}

inline Tensor countOf(int64_t count) { return tensorOf<int64_t>({}, {count}); }

/// Its state counts all the trips so far, and y is minus that.
inline Model tripCounterOn(const std::string& device) {
  return modelOn(device, R"(
      (int64 n, float[1] count) => (float[1] y, float[1] next) <bool t = {1}, float one = {1}> {
        next = Loop(n, t, count) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
          d = Identity(c)  w = Add(v, one) }>
        y = Neg(next) })",
                 {.state = {{"count", "next"}}});
}

}  // namespace smalti
