#pragma once

#include "messages.h"
#include "repository.h"

namespace smalti::server {

/// What each path means. Any number of threads may use it.
class Routes {
 public:
  /// It answers to loopback's names and addresses, and to `hosts`, of which "*" allows any.
  Routes(const Repository& repository, const Settings& settings, const MemoryBudget& budget,
         std::vector<std::string> hosts)
      : repository_(repository), settings_(settings), budget_(budget), hosts_(std::move(hosts)) {}

  /// Throws a Refusal for a request that is not allowed in, before its body is read.
  void screen(const Request& request) const;

  /// Calls `reply`, now or later, whatever goes wrong.
  void handle(Request& request, const Reply& reply);

  /// What `make` returns, or the JSON error for what it throws. Every response passes through here.
  Response conclude(const std::function<Response()>& make);

 private:
  using Path = std::span<const std::string>;

  /// Nothing, if the reply is left to a model.
  std::optional<Response> route(Request& request, const Reply& reply);
  std::optional<Response> routeModel(Path path, Request& request, const Reply& reply);
  Response metrics();
  /// Throws a Refusal if a GPU has failed for good, since only a new process can use it again.
  void checkHealth();

  const Repository& repository_;
  const Settings& settings_;
  const MemoryBudget& budget_;
  const std::vector<std::string> hosts_;
  std::once_flag failureLogged_;
  std::mutex mutex_;
  std::map<int, int64_t> responses_;  ///< By status
};

}  // namespace smalti::server
