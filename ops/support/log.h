#pragma once

// Messages for the host's logger. Any thread may log. With no logger, nothing is even formatted.

#include <fmt/core.h>

#include <functional>
#include <string>

namespace smalti::internal::inline ops {

enum class LogLevel { Debug, Info, Warning };

using Logger = std::function<void(LogLevel level, const std::string& message)>;

/// It gets the messages from `least` up. An empty one ends logging.
void setLogger(Logger logger, LogLevel least);

/// Whatever the logger throws is dropped, and so is what it causes to be logged.
void logFormatted(LogLevel level, fmt::string_view format, fmt::format_args arguments);

template <class... Args>
void logDebug(fmt::format_string<Args...> format, Args&&... args) {
  logFormatted(LogLevel::Debug, format, fmt::make_format_args(args...));
}

template <class... Args>
void logInfo(fmt::format_string<Args...> format, Args&&... args) {
  logFormatted(LogLevel::Info, format, fmt::make_format_args(args...));
}

/// A warning about a model goes through Settings::warn, which calls this.
template <class... Args>
void logWarning(fmt::format_string<Args...> format, Args&&... args) {
  logFormatted(LogLevel::Warning, format, fmt::make_format_args(args...));
}

}  // namespace smalti::internal::inline ops
