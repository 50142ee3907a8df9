#pragma once

#include <fmt/core.h>

#include <stdexcept>

namespace smalti::server {

enum class Status {
  Ok = 200,
  BadRequest = 400,
  Unauthorised = 401,
  Forbidden = 403,
  NotFound = 404,
  WrongMethod = 405,
  TooSlow = 408,
  TooLarge = 413,
  WrongEncoding = 415,
  HeaderTooLarge = 431,
  Failed = 500,
  Busy = 503,
  TimedOut = 504,
};

/// Why a request is not served. The client gets the message.
struct Refusal : std::runtime_error {
  template <class... Args>
  Refusal(Status status, fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)), status(status) {}

  Status status;
};

template <class... Args>
[[noreturn]] void badRequest(fmt::format_string<Args...> format, Args&&... args) {
  throw Refusal(Status::BadRequest, format, std::forward<Args>(args)...);
}

}  // namespace smalti::server
