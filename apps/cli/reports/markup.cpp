#include "cli/reports/markup.h"

#include "cli/outputs/text.h"

namespace smalti::cli {

std::string escape(std::string_view text) {
  std::string escaped;
  for (const char letter : printable(text)) {
    const bool special = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    escaped += special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return escaped;
}

std::string kindOf(const KernelReport& kernel) {
  return escape(kernel.summary.substr(0, kernel.summary.find(' ')));
}

std::string describeSeconds(double seconds) {
  if (seconds < 1e-3) return fmt::format("{:.1f} µs", seconds * 1e6);
  return seconds < 1 ? fmt::format("{:.2f} ms", seconds * 1e3) : fmt::format("{:.2f} s", seconds);
}

}  // namespace smalti::cli
