#include "engine/support/text.h"

#include <strings.h>

#include <vector>

namespace smalti::internal::engine {

std::string join(std::span<const std::string> parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) {
    if (&part != parts.data()) text += separator;
    text += part;
  }
  return text;
}

bool hasEnding(std::string_view name, std::string_view ending) {
  return name.size() >= ending.size() &&
         strncasecmp(name.data() + name.size() - ending.size(), ending.data(), ending.size()) == 0;
}

std::string listOf(std::span<const int64_t> numbers) {
  std::vector<std::string> parts;
  for (const int64_t number : numbers) parts.push_back(std::to_string(number));
  return "[" + join(parts, ",") + "]";
}

}  // namespace smalti::internal::engine
