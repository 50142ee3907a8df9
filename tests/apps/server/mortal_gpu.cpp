// Gives a process the stand-in for NVIDIA's driver, whose context SIGUSR1 then kills.

#include <csignal>

#include "../../engine/devices/cuda/fake_driver.h"

namespace {

[[gnu::constructor]] void install() {
  std::signal(SIGUSR1, [](int) { smalti::internal::tests::fakeDriver().contextIsDead = true; });
}

}  // namespace
