#pragma once

// What is done to a request's body before a JSON parser may see it.

#include "messages.h"

namespace smalti::server {

/// Undoes the request's Content-Encoding.
void decompress(Request& request, int64_t mostBytes);

struct JsonSurvey {
  /// At least what the parsed document takes.
  int64_t treeBytes = 0;
  /// If the text has NaN or Infinity as Python writes them, which is not JSON: the text with those
  /// as strings.
  std::optional<std::string> repaired;
};

/// Throws a Refusal if the text nests too deep.
JsonSurvey surveyJson(std::string_view text);

}  // namespace smalti::server
