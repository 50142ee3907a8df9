#include "flags.h"

#include <charconv>
#include <optional>

#include "errors.h"

namespace smalti {
namespace {

/// "1..64x3x224x224"; no text at all is a scalar's shape.
std::optional<std::vector<Range>> parseSizes(std::string_view rest) {
  const auto accept = [&](std::string_view token) {
    const bool found = rest.starts_with(token);
    if (found) rest.remove_prefix(token.size());
    return found;
  };
  const auto number = [&](int64_t& value) {
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), value);
    rest.remove_prefix(end - rest.data());
    return error == std::errc();
  };
  std::vector<Range> ranges;
  while (!rest.empty()) {
    Range range = 0;
    if ((!ranges.empty() && !accept("x")) || !number(range.low)) return std::nullopt;
    range.high = range.low;
    if (accept("..") && !number(range.high)) return std::nullopt;
    ranges.push_back(range);
  }
  return ranges;
}

}  // namespace

void addShape(std::map<std::string, std::vector<Range>>& shapes, const std::string& flag) {
  const size_t equals = flag.rfind('=');
  const auto ranges =
      equals == std::string::npos ? std::nullopt : parseSizes(flag.substr(equals + 1));
  if (!ranges)
    invalidInput("--shape {}: write NAME=1x3x224x224, or with ranges, NAME=1..64x1..512", flag);
  if (!shapes.emplace(flag.substr(0, equals), *ranges).second)
    invalidInput("--shape is given twice for \"{}\"", flag.substr(0, equals));
}

}  // namespace smalti
