#include "describe.h"

#include <fmt/format.h>

namespace smalti {

std::string describe(const Tensor& tensor) {
  return fmt::format("{}[{}]", nameOf(tensor.type()), fmt::join(tensor.shape(), ","));
}

std::string describe(const Port& port) {
  std::vector<std::string> sizes;
  for (const auto& [range, name] : port.shape) {
    sizes.push_back(name.empty() ? std::to_string(range.low)
                    : range.high == Range::unlimited
                        ? name
                        : fmt::format("{}={}..{}", name, range.low, range.high));
  }
  if (!port.ranked) sizes = {"..."};
  return fmt::format("{}{}{}[{}]", port.optional ? "optional " : "",
                     port.sequence ? "sequence of " : "", nameOf(port.type), fmt::join(sizes, ","));
}

std::string describe(const Value& value) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) return describe(*tensor);
  const auto* sequence = std::get_if<Sequence>(&value);
  return sequence != nullptr ? fmt::format("sequence of {}", sequence->size()) : "absent";
}

std::string describeBytes(int64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  if (bytes < 1000000) return fmt::format("{:.1f} kB", bytes / 1e3);
  return fmt::format("{:.1f} MB", bytes / 1e6);
}

}  // namespace smalti
