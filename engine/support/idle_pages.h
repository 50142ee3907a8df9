#pragma once

namespace smalti::internal::engine {

/// Unmaps the pages of libsmalti that only starting and compiling read: its relocations, and the
/// code that api/libsmalti.ld puts after them. One that is wanted again comes back from the file.
/// Does nothing in a program that links the engine statically.
void releaseIdlePages();

}  // namespace smalti::internal::engine
