#pragma once

#include <functional>
#include <string>

#include "importers/onnx/onnx_import.h"
#include "ops/support/error.h"

namespace smalti::internal::importers {

/// `graph` begins with its signature, and may be followed by functions of the domain "local".
inline OnnxModel modelOf(std::string_view graph, int opset = 23) {
  return OnnxModel::fromText(
      fmt::format(R"(<ir_version: 10, opset_import: ["": {}, "local": 1]> g {})", opset, graph));
}

/// The error that `action` throws, after "invalid: ", "unsupported: " or "internal: ".
inline std::string errorOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const ops::Error& error) {
    constexpr std::string_view kinds[] = {"invalid", "unsupported", "internal"};
    return fmt::format("{}: {}", kinds[static_cast<int>(error.kind())], error.what());
  }
  return "no error";
}

}  // namespace smalti::internal::importers
