#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace smalti::internal::inline ops {

enum class ErrorKind {
  InvalidInput,  ///< The user's model, tensor or option is wrong.
  Unsupported,   ///< It is valid, and we cannot run it.
  Internal,      ///< Our bug, or a failure of the driver or the machine.
};

/// The one exception that the engine throws. Callers add to its message with inContext.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

template <class... Args>
[[noreturn]] void invalidInput(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ErrorKind::InvalidInput, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void unsupported(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ErrorKind::Unsupported, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void internalError(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ErrorKind::Internal, fmt::format(format, std::forward<Args>(args)...));
}

/// Runs `action`, putting `context` before the message of any Error.
template <class Action>
decltype(auto) inContext(std::string_view context, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    if (context.empty()) throw;
    throw Error(error.kind(), fmt::format("{}: {}", context, error.what()));
  }
}

}  // namespace smalti::internal::inline ops

/// Checks an invariant of our own, in every build.
#define SMALTI_CHECK(condition) \
  ((condition)                  \
       ? void()                 \
       : ::smalti::internal::ops::internalError("{}:{}: {}", __FILE_NAME__, __LINE__, #condition))
