#pragma once

namespace smalti::engine {

/// Unmaps the 7 MB of libsmalti that only a process's start reads: its relocations, and the code
/// that api/libsmalti.ld puts after them. A page that is wanted again comes back from the file.
/// Does nothing in a program that links the engine statically.
void releaseStartUpPages();

}  // namespace smalti::engine
