#include "flags.h"

#include <smalti/error.h>

#include <charconv>
#include <optional>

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
  if (!ranges) {
    throw Error(ErrorKind::InvalidInput,
                "--shape " + flag + ": write NAME=1x3x224x224, or with ranges, NAME=1..64x1..512");
  }
  if (!shapes.emplace(flag.substr(0, equals), *ranges).second) {
    throw Error(ErrorKind::InvalidInput,
                "--shape is given twice for \"" + flag.substr(0, equals) + '"');
  }
}

Precision precisionOf(const std::string& name) {
  return name == "fp16"   ? Precision::Float16
         : name == "bf16" ? Precision::BFloat16
         : name == "tf32" ? Precision::TensorFloat32
         : name == "fp32" ? Precision::Float32
                          : Precision::Default;
}

}  // namespace smalti
