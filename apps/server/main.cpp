#include <smalti/kernel.h>

#include <csignal>

#include "http_server.h"
#include "log.h"
#include "routes.h"

namespace smalti::server {
namespace {

Exit serve(const std::variant<Settings, Exit>& parsed) {
  if (const auto* status = std::get_if<Exit>(&parsed)) return *status;
  const auto& settings = std::get<Settings>(parsed);
  MemoryBudget budget(settings.limits.memoryBytes);
  HttpServer server(settings, budget);  // It outlives the workers, which reply through it
  for (const std::string& plugin : settings.plugins) loadPlugin(plugin);
  const Repository repository(settings, budget);
  std::vector<std::string> hosts = settings.allowedHosts;
  hosts.push_back(hosts.empty() && !server.isLoopback() ? "*" : settings.host);
  Routes routes(repository, settings, budget, hosts);
  if (!server.isLoopback() && settings.token.empty())
    log("warning: anyone who can reach this machine can use the models; see --token-file");
  server.run(routes, [&] { log("listening on {}", server.url()); });
  return Exit::Done;
}

}  // namespace
}  // namespace smalti::server

int main(int count, char** words) {  // NOLINT(bugprone-exception-escape): only logging can throw
  std::signal(SIGPIPE, SIG_IGN);     // Whoever reads the log may go
  namespace server = smalti::server;
  return smalti::exitStatusOf([&] { return server::serve(server::parseSettings(count, words)); },
                              [](const std::string& message) { server::log("{}", message); });
}
