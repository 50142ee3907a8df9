// What libfmt holds, so that libsmalti-runtime needs no library but the system's. This file is
// compiled without inlining, and so defines every function that formatting can reach.

#define FMT_HEADER_ONLY
#include <fmt/format.h>

namespace smalti::detail {

// NOLINTNEXTLINE(misc-use-internal-linkage): it must be compiled, though nothing calls it
std::string reachAllOfFmt(fmt::string_view format, fmt::format_args arguments) {
  return fmt::vformat(format, arguments);
}

}  // namespace smalti::detail
