#include "engine/support/start_up_pages.h"

#include <sys/mman.h>

// The first is the linker's name for where the library begins.
[[gnu::visibility("hidden")]] extern char libraryBegin[] asm("__ehdr_start");
[[gnu::weak, gnu::visibility("hidden")]] extern char startUpEnd[] asm("smaltiStartUpEnd");

namespace smalti::engine {

void releaseStartUpPages() {
  if (+startUpEnd != nullptr) madvise(libraryBegin, startUpEnd - libraryBegin, MADV_DONTNEED);
}

}  // namespace smalti::engine
