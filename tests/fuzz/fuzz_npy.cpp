// Any bytes are read as an array that survives being written and read again, or are refused.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "engine/tensors/tensors.h"
#include "tests/fuzz/refusal.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace smalti::internal;
  static const int file = memfd_create("fuzz_npy", 0);
  static const std::string path = fmt::format("/proc/self/fd/{}", file);
  SMALTI_CHECK(ftruncate(file, 0) == 0 && pwrite(file, data, size, 0) == size);
  ops::Tensor first;
  bool accepted = false;
  fuzz::mayRefuse([&] {
    first = engine::readNpy(path);
    accepted = true;
  });
  if (!accepted) return 0;
  engine::writeNpy(path, first);
  const ops::Tensor second = engine::readNpy(path);
  SMALTI_CHECK(second.type() == first.type() && second.shape() == first.shape());
  SMALTI_CHECK(std::equal(first.data(), first.data() + first.bytes(), second.data()));
  return 0;
}
