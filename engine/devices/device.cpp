#include "engine/devices/device.h"

#include "ops/error.h"

namespace smalti::engine {

void Device::await(ForeignStream) const {
  ops::unsupported("{} cannot wait for a stream of the caller's; only cuda and hip can", name());
}

}  // namespace smalti::engine
