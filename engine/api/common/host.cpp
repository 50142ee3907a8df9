#include "smalti/host.h"

#include "engine/api/common/namespaces.h"
#include "ops/support/log.h"
#include "ops/support/memory.h"
#include "ops/support/thread.h"

namespace smalti {

using namespace detail;

static_assert(static_cast<int>(LogLevel::Debug) == static_cast<int>(ops::LogLevel::Debug) &&
              static_cast<int>(LogLevel::Info) == static_cast<int>(ops::LogLevel::Info) &&
              static_cast<int>(LogLevel::Warning) == static_cast<int>(ops::LogLevel::Warning));

void setAllocator(Allocator allocator) try {
  ops::setAllocator({std::move(allocator.allocate), std::move(allocator.deallocate)});
} catch (...) {
  rethrowPublicly();
}

void setThreadStarter(ThreadStarter starter) try {
  ops::setThreadStarter(std::move(starter));
} catch (...) {
  rethrowPublicly();
}

void setLogger(Logger logger, LogLevel least) try {
  ops::Logger inner;
  if (logger) {
    inner = [logger = std::move(logger)](ops::LogLevel level, const std::string& message) {
      logger(static_cast<LogLevel>(level), message);
    };
  }
  ops::setLogger(std::move(inner), static_cast<ops::LogLevel>(least));
} catch (...) {
  rethrowPublicly();
}

}  // namespace smalti
