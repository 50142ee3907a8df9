#include "codegen/backends/cpu/host_code.h"

#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

[[noreturn]] void cannotLoad() {
  ops::internalError("cannot get memory for machine code: {}",
                     std::generic_category().message(errno));
}

}  // namespace

HostCode::HostCode(std::string_view image) {
  const size_t size = image.size();
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) cannotLoad();
  memory_ = {pages, [size](void* owned) { munmap(owned, size); }};
  auto* const start = static_cast<char*>(pages);
  image.copy(start, size);
  if (mprotect(pages, size, PROT_READ | PROT_EXEC) != 0) cannotLoad();
  __builtin___clear_cache(start, start + size);
}

}  // namespace smalti::internal::codegen
