#include "engine/support/idle_pages.h"

#include <sys/mman.h>

// The first is the linker's name for where the library begins.
[[gnu::visibility("hidden")]] extern char libraryBegin[] asm("__ehdr_start");
[[gnu::weak, gnu::visibility("hidden")]] extern char idleEnd[] asm("smaltiIdleEnd");

namespace smalti::internal::engine {

void releaseIdlePages() {
  if (+idleEnd != nullptr) madvise(libraryBegin, idleEnd - libraryBegin, MADV_DONTNEED);
}

}  // namespace smalti::internal::engine
