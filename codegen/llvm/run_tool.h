#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace smalti::internal::codegen {

struct ToolResult {
  bool succeeded;
  std::string output;
  std::string log;  ///< All that it printed, without the last newline
};

/// Runs an assembler or a linker as `words... INPUT -o OUTPUT`, on files in a temporary folder.
/// INPUT's name ends with `extension`. Gives nothing if there is no such program.
std::optional<ToolResult> runTool(std::vector<std::string> words, std::string_view input,
                                  std::string_view extension);

}  // namespace smalti::internal::codegen
