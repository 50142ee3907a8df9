#include "routes.h"

#include <arpa/inet.h>
#include <strings.h>

#include <boost/algorithm/string/case_conv.hpp>
#include <charconv>

#include "assets.h"
#include "documents.h"
#include "inference.h"
#include "log.h"

namespace smalti::server {
namespace {

std::string_view pathOf(const Request& request) {
  const std::string_view path =
      std::string_view(request.target).substr(0, request.target.find('?'));
  constexpr std::string_view scheme = "http://";  // As a client writes to a proxy
  if (!path.starts_with(scheme)) return path;
  const size_t slash = path.find('/', scheme.size());
  return slash == path.npos ? "/" : path.substr(slash);
}

/// "Example.COM.:80" is example.com, and "[::1]:80" is ::1.
std::string nameOf(std::string_view host) {
  const size_t colon = host.rfind(':');
  const bool hasPort = colon != host.npos && (host.starts_with('[') || host.find(':') == colon) &&
                       host.find_first_not_of("0123456789", colon + 1) == host.npos;
  if (hasPort) host = host.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.ends_with('.')) host.remove_suffix(1);
  return boost::to_lower_copy(std::string(host));
}

bool isLoopback(const std::string& name) {
  in_addr old{};
  in6_addr address{};
  if (inet_pton(AF_INET, name.c_str(), &old) == 1) return ntohl(old.s_addr) >> 24 == 127;
  if (inet_pton(AF_INET6, name.c_str(), &address) == 1) return IN6_IS_ADDR_LOOPBACK(&address);
  return name == "localhost" || name.ends_with(".localhost");
}

/// A page can point its own site's name at 127.0.0.1 (DNS rebinding), and then read a local server
/// as if it were that site. Only the Host header gives it away. Ports and case do not count.
bool isAllowedHost(std::string_view header, const std::vector<std::string>& allowed) {
  if (header.empty()) return true;  // As from a load balancer's probe, and never from a browser
  const std::string name = nameOf(header);
  const auto admits = [&](const std::string& host) { return host == "*" || nameOf(host) == name; };
  return isLoopback(name) || std::ranges::any_of(allowed, admits);
}

/// Browsers send Sec-Fetch-Site only over TLS and to loopback, and Origin with every POST.
bool isFromAnotherSite(const Request& request) {
  if (!request.fetchSite.empty()) return request.fetchSite.ends_with("-site");
  return !request.origin.empty() && !request.origin.ends_with("://" + request.host);
}

/// The parts between slashes, with their %XX decoded. They are only ever compared with names.
std::vector<std::string> segmentsOf(std::string_view path) {
  std::vector<std::string> segments(1);
  for (size_t i = 0; i < path.size(); ++i) {
    if (path[i] == '/') {
      segments.emplace_back();
      continue;
    }
    auto byte = static_cast<uint8_t>(path[i]);
    if (byte == '%') {
      const char* digits = path.data() + i + 1;
      i += 2;
      if (i >= path.size() || std::from_chars(digits, digits + 2, byte, 16).ptr != digits + 2)
        badRequest("a % in the path lacks its two hexadecimal digits");
    }
    segments.back() += static_cast<char>(byte);
  }
  return segments;
}

/// Its time does not tell how much of the token was right.
bool bears(std::string_view authorization, std::string_view token) {
  constexpr std::string_view scheme = "Bearer ";
  if (authorization.size() != scheme.size() + token.size()) return false;
  int difference = strncasecmp(authorization.data(), scheme.data(), scheme.size());  // NOLINT
  for (size_t i = 0; i < token.size(); ++i)
    difference |= authorization[scheme.size() + i] ^ token[i];
  return difference == 0;
}

/// What probes and a browser need before they can have a token. None of it tells of the models.
std::optional<Response> openResponse(std::string_view path) {
  const auto text = [](std::string_view contents, std::string_view type = "application/json") {
    return Response{.text = std::string(contents), .contentType = type};
  };
  if (path == "/v2/health/live") return text(R"({"live":true})");
  if (path == "/v2/health/ready") return text(R"({"ready":true})");
  if (path == "/openapi.json") return text(openApiJson);
  if (path == "/page.js") return text(pageScript, "text/javascript; charset=utf-8");
  if (path != "/") return std::nullopt;
  Response page = text(pageHtml, "text/html; charset=utf-8");
  page.headers =
      "Content-Security-Policy: default-src 'self'; style-src 'unsafe-inline'; img-src data:; "
      "frame-ancestors 'none'\r\n";
  return page;
}

struct WrongMethod : Refusal {
  explicit WrongMethod(std::string_view allowed)
      : Refusal(Status::WrongMethod, "this path takes {}", allowed), allowed(allowed) {}
  std::string_view allowed;
};

void expect(const Request& request, std::string_view method) {
  if (request.method != method) throw WrongMethod(method);
}

Response errorResponse(Status status, std::string_view message, std::string headers = {}) {
  if (status == Status::Unauthorised) headers = "WWW-Authenticate: Bearer\r\n";
  if (status == Status::Busy) headers = "Retry-After: 1\r\n";
  if (status == Status::Failed) log("{}", message);
  return {.status = status,
          .text = fmt::format(R"({{"error":{}}})", jsonString(message)),
          .headers = std::move(headers)};
}

Response responseOf(const std::function<Response()>& make) try {
  return make();
} catch (const WrongMethod& refusal) {
  return errorResponse(refusal.status, refusal.what(),
                       fmt::format("Allow: {}\r\n", refusal.allowed));
} catch (const Refusal& refusal) {
  return errorResponse(refusal.status, refusal.what());
} catch (const Error& error) {
  return errorResponse(error.kind() == ErrorKind::Internal ? Status::Failed : Status::BadRequest,
                       error.what());
} catch (const std::exception& error) {
  return errorResponse(Status::Failed, error.what());
}

void infer(ServedModel& model, Request& request, const Limits& limits, const Reply& reply) {
  Inference inference = readInference(request, model, limits);
  request.timeout = inference.timeout;
  request.cancel = model.submit(
      std::move(inference.inputs),
      [&model, &request, reply, wishes = std::move(inference.wishes)](Outcome outcome) {
        reply([&model, &request, wishes, outcome = std::move(outcome)] {
          return writeInference(model, wishes, outcome, request.memory);
        });
      });
}

}  // namespace

void Routes::screen(const Request& request) const {
  if (!isAllowedHost(request.host, hosts_)) {
    throw Refusal(Status::Forbidden, "this server is not \"{:.255}\"; see --allowed-host",
                  request.host);
  }
  // Or any page that the user visits could have the browser run a model on localhost.
  if (request.method != "GET" && isFromAnotherSite(request))
    throw Refusal(Status::Forbidden, "another site's pages may not use this server");
  if (settings_.token.empty() || bears(request.authorization, settings_.token)) return;
  if (!openResponse(pathOf(request)))
    throw Refusal(Status::Unauthorised, "the request needs the header Authorization: Bearer TOKEN");
}

void Routes::handle(Request& request, const Reply& reply) try {
  if (std::optional<Response> response = route(request, reply))
    reply([response = std::move(*response)] { return response; });
} catch (...) {
  reply([failure = std::current_exception()]() -> Response { std::rethrow_exception(failure); });
}

Response Routes::conclude(const std::function<Response()>& make) {
  Response response = responseOf(make);
  const std::scoped_lock lock(mutex_);
  ++responses_[static_cast<int>(response.status)];
  return response;
}

std::optional<Response> Routes::route(Request& request, const Reply& reply) {
  const std::string_view path = pathOf(request);
  const auto answer = [&](Response response) {
    expect(request, "GET");
    return response;
  };
  constexpr std::string_view models = "/v2/models/";
  if (path == "/v2/models/stats" && repository_.versionsOf("stats").empty())
    return answer({.text = modelStatistics(repository_.all())});
  if (path.starts_with(models))
    return routeModel(segmentsOf(path.substr(models.size())), request, reply);
  if (path == "/v2/health/live" || path == "/v2/health/ready") checkHealth();
  if (std::optional<Response> open = openResponse(path)) return answer(std::move(*open));
  if (path == "/v2" || path == "/v2/") return answer({.text = serverMetadata()});
  if (path == "/metrics") return answer(metrics());
  if (path == "/v2/repository/index") {
    expect(request, "POST");
    return Response{.text = repositoryIndex(repository_.all())};
  }
  if (path.starts_with("/v2/repository/models/"))
    badRequest("models are loaded when the server starts, and stay");
  throw Refusal(Status::NotFound, "there is no such path; /openapi.json lists them");
}

std::optional<Response> Routes::routeModel(Path path, Request& request, const Reply& reply) {
  const std::string& name = path[0];
  ServedModels chosen = repository_.versionsOf(name);
  if (chosen.empty()) throw Refusal(Status::NotFound, "there is no model \"{}\"", name);
  path = path.subspan(1);
  if (path.size() >= 2 && path[0] == "versions") {
    std::erase_if(chosen, [&](const ServedModel* model) { return model->version() != path[1]; });
    if (chosen.empty())
      throw Refusal(Status::NotFound, R"(model "{}" has no version "{}")", name, path[1]);
    path = path.subspan(2);
  }
  ServedModel& model = *chosen.back();

  const auto asks = [&](std::string_view action, std::string_view method) {
    const bool matches = action.empty() ? path.empty() : path.size() == 1 && path[0] == action;
    if (matches) expect(request, method);
    return matches;
  };
  if (asks("infer", "POST")) {
    infer(model, request, settings_.limits, reply);
    return std::nullopt;
  }
  if (asks("", "GET")) return Response{.text = modelMetadata(model, repository_.versionsOf(name))};
  if (asks("config", "GET")) return Response{.text = modelConfiguration(model, settings_)};
  if (asks("stats", "GET")) return Response{.text = modelStatistics(chosen)};
  if (asks("ready", "GET")) {
    if (const std::string failure = model.failure(); !failure.empty())
      throw Refusal(Status::Busy, "{}", failure);
    return Response{.text = fmt::format(R"({{"name":{},"ready":true}})", jsonString(name))};
  }
  throw Refusal(Status::NotFound, "a model has /infer, /config, /stats and /ready");
}

void Routes::checkHealth() {
  for (const ServedModel* model : repository_.all()) {
    const std::string failure = model->failure();
    if (failure.empty()) continue;
    std::call_once(failureLogged_, [&] { log("{}", failure); });
    throw Refusal(Status::Busy, "a GPU has failed, and the server must be restarted");
  }
}

Response Routes::metrics() {
  std::unique_lock lock(mutex_);
  const std::map<int, int64_t> responses = responses_;
  lock.unlock();
  return {.text = metricsText(repository_.all(), responses, budget_.held()),
          .contentType = "text/plain; version=0.0.4; charset=utf-8"};
}

}  // namespace smalti::server
