#include "engine/devices/common/device.h"

#include "ops/support/error.h"

namespace smalti::internal::engine {

void Device::await(ForeignStream) const {
  ops::unsupported("{} cannot wait for a stream of the caller's; only cuda and hip can", name());
}

void checkDriversProcess(std::string_view driver, ops::Process starter) {
  if (starter.isCurrent()) return;
  ops::unsupported(
      "{} was started before this process was forked, and does not work in a child: load GPU "
      "models only after the fork, or start the process afresh (multiprocessing's \"spawn\")",
      driver);
}

}  // namespace smalti::internal::engine
