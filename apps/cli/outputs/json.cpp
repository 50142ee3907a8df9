#include "cli/outputs/json.h"

#include <fmt/format.h>

#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <nlohmann/json.hpp>

#include "common/inputs.h"

namespace smalti::cli {
namespace {

std::string jsonOfElement(const Tensor& tensor, int64_t i) {
  switch (tensor.type()) {
    case ElementType::String: return jsonOfText(tensor.strings()[i]);
    case ElementType::Bool: return tensor.at(i) != 0 ? "true" : "false";
    case ElementType::Int64: return fmt::to_string(tensor.as<int64_t>()[i]);
    case ElementType::UInt64: return fmt::to_string(tensor.as<uint64_t>()[i]);
    default: break;
  }
  const double value = tensor.at(i);
  if (std::isnan(value)) return R"("NaN")";
  if (std::isinf(value)) return value > 0 ? R"("Infinity")" : R"("-Infinity")";
  const bool isNarrow = isFloat(tensor.type()) && tensor.type() != ElementType::Float64;
  return isNarrow ? fmt::to_string(static_cast<float>(value)) : fmt::to_string(value);
}

/// Appends the elements from `next` on that fill `shape`.
void append(std::string& json, const Tensor& tensor, std::span<const int64_t> shape,
            int64_t& next) {
  if (shape.empty()) {
    json += jsonOfElement(tensor, next++);
    return;
  }
  json += '[';
  for (int64_t i = 0; i < shape[0]; ++i) {
    if (i > 0) json += ',';
    append(json, tensor, shape.subspan(1), next);
  }
  json += ']';
}

}  // namespace

std::string jsonOfText(std::string_view text) {
  using nlohmann::json;
  const std::string quoted = json(text).dump(-1, ' ', false, json::error_handler_t::replace);
  return boost::replace_all_copy(quoted, "\x7F", "\\u007f");  // The one control that JSON allows
}

std::string jsonOfValue(const Value& value) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) {
    std::string json;
    int64_t next = 0;
    append(json, *tensor, tensor->shape(), next);
    return json;
  }
  const auto* sequence = std::get_if<Sequence>(&value);
  if (sequence == nullptr) return "null";
  std::vector<std::string> tensors;
  for (const Tensor& tensor : *sequence) tensors.push_back(jsonOfValue(tensor));
  return fmt::format("[{}]", fmt::join(tensors, ","));
}

}  // namespace smalti::cli
