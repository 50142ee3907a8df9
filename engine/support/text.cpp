#include "engine/support/text.h"

#include <fmt/ranges.h>
#include <strings.h>

namespace smalti::internal::engine {

std::string join(std::span<const std::string> parts, std::string_view separator) {
  return fmt::format("{}", fmt::join(parts, separator));
}

bool hasEnding(std::string_view name, std::string_view ending) {
  return name.size() >= ending.size() &&
         strncasecmp(name.data() + name.size() - ending.size(), ending.data(), ending.size()) == 0;
}

std::string listOf(std::span<const int64_t> numbers) {
  return fmt::format("[{}]", fmt::join(numbers, ","));
}

}  // namespace smalti::internal::engine
