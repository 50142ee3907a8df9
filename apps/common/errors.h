#pragma once

// How the command line and the server fail.

#include <fmt/format.h>
#include <smalti/error.h>

#include <filesystem>

namespace smalti {

template <class... Args>
[[noreturn]] void invalidInput(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ErrorKind::InvalidInput, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void unsupported(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ErrorKind::Unsupported, fmt::format(format, std::forward<Args>(args)...));
}

inline std::string describe(const std::filesystem::filesystem_error& error) {
  return error.path1().string() + ": " + error.code().message();
}

/// The status that a program exits with.
enum class Exit { Done = 0, Failed = 1, InvalidInput = 2, Unsupported = 3 };

constexpr Exit exitFor(ErrorKind kind) {
  return kind == ErrorKind::InvalidInput  ? Exit::InvalidInput
         : kind == ErrorKind::Unsupported ? Exit::Unsupported
                                          : Exit::Failed;
}

/// Runs a program's `work`, and gives `report` the message of what that throws.
int exitStatusOf(const auto& work, const auto& report) try {
  return static_cast<int>(work());
} catch (const Error& error) {
  report(error.what());
  return static_cast<int>(exitFor(error.kind()));
} catch (const std::filesystem::filesystem_error& error) {
  report(describe(error));
  return static_cast<int>(Exit::InvalidInput);
} catch (const std::exception& error) {
  report(error.what());
  return static_cast<int>(Exit::Failed);
}

}  // namespace smalti
