#pragma once

#include <memory>

#include "memory_budget.h"
#include "settings.h"

namespace smalti::server {

class Routes;

class HttpServer {
 public:
  /// Takes the address, so that a mistake shows before the models are loaded.
  HttpServer(const Settings& settings, MemoryBudget& budget);
  ~HttpServer();

  /// "http://127.0.0.1:8000"
  std::string url() const;
  bool isLoopback() const;

  /// Serves until SIGTERM or SIGINT, and returns when every request begun by then is answered. It
  /// calls `ready` once clients can connect.
  void run(Routes& routes, const std::function<void()>& ready);

 private:
  class Connection;
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace smalti::server
