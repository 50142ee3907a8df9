#include <smalti/kernel.h>

#include <csignal>

#include "http_server.h"
#include "log.h"
#include "routes.h"

namespace smalti::server {
namespace {

void serve(const Settings& settings) {
  MemoryBudget budget(settings.limits.memoryBytes);
  HttpServer server(settings, budget);  // It outlives the workers, which reply through it
  for (const std::string& plugin : settings.plugins) loadPlugin(plugin);
  const Repository repository(settings, budget);
  std::vector<std::string> hosts = settings.allowedHosts;
  hosts.push_back(hosts.empty() && !server.isLoopback() ? "*" : settings.host);
  Routes routes(repository, settings, budget, AllowedHosts(hosts));
  if (!server.isLoopback() && settings.token.empty())
    log("warning: anyone who can reach this machine can use the models; see --token-file");
  server.run(routes, [&] { log("listening on {}", server.url()); });
}

int execute(int count, char** words) try {
  const auto parsed = parseSettings(count, words);
  if (const int* status = std::get_if<int>(&parsed)) return *status;
  serve(std::get<Settings>(parsed));
  return 0;
} catch (const Error& error) {
  log("{}", error.what());
  return error.kind() == ErrorKind::InvalidInput  ? 2
         : error.kind() == ErrorKind::Unsupported ? 3
                                                  : 1;
} catch (const std::filesystem::filesystem_error& error) {
  log("{}: {}", error.path1().string(), error.code().message());
  return 2;
} catch (const std::exception& error) {
  log("{}", error.what());
  return 1;
}

}  // namespace
}  // namespace smalti::server

int main(int count, char** words) {  // NOLINT(bugprone-exception-escape): only logging can throw
  std::signal(SIGPIPE, SIG_IGN);     // Whoever reads the log may go
  return smalti::server::execute(count, words);
}
