#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include "../common/progress.h"

namespace smalti::server {

/// Writes one line to the standard error. No name in it can start another, or steer a terminal.
template <class... Args>
void log(fmt::format_string<Args...> format, Args&&... args) {
  std::string line = fmt::format(format, std::forward<Args>(args)...);
  std::ranges::replace_if(line, [](unsigned char byte) { return byte < ' ' || byte == 127; }, ' ');
  const Progress::Pause pause;
  std::fprintf(stderr, "smalti-serve: %s\n", line.c_str());
}

}  // namespace smalti::server
