#pragma once

#include <functional>
#include <string>
#include <vector>

namespace smalti::internal::inline ops {

/// What a function or a member gives for each item, in order: `mapped(windows, &Window::tap)`.
auto mapped(const auto& items, const auto& function) {
  std::vector<std::decay_t<decltype(std::invoke(function, *std::begin(items)))>> results;
  results.reserve(std::size(items));
  for (const auto& item : items) results.push_back(std::invoke(function, item));
  return results;
}

/// The same for texts, as one text with `separator` between them.
std::string listed(const auto& items, std::string_view separator, const auto& function) {
  std::string text;
  for (std::string_view before; const auto& item : items) {
    text.append(before).append(std::invoke(function, item));
    before = separator;
  }
  return text;
}

}  // namespace smalti::internal::inline ops
