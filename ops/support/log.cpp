#include "ops/support/log.h"

#include "ops/support/hook.h"

namespace smalti::internal::inline ops {
namespace {

struct Listener {
  Logger logger;
  LogLevel least;
};

constinit Hook<Listener> listener;
constinit thread_local bool isInLogger = false;

}  // namespace

void setLogger(Logger logger, LogLevel least) {
  listener.set(logger ? std::make_unique<Listener>(Listener{std::move(logger), least}) : nullptr);
}

void logFormatted(LogLevel level, fmt::string_view format, fmt::format_args arguments) {
  const auto current = listener.get();
  if (!current || level < current->least || std::exchange(isInLogger, true)) return;
  try {
    current->logger(level, fmt::vformat(format, arguments));
  } catch (...) {  // NOLINT(bugprone-empty-catch): a message is not worth failing for
  }
  isInLogger = false;
}

}  // namespace smalti::internal::inline ops
