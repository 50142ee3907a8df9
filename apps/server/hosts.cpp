#include "hosts.h"

#include <arpa/inet.h>

#include <algorithm>

#include "../common/lower_case.h"

namespace smalti::server {
namespace {

/// "Example.COM.:80" is example.com, and "[::1]:80" is ::1.
std::string nameOf(std::string_view host) {
  const size_t colon = host.rfind(':');
  const bool hasPort = colon != host.npos && (host.starts_with('[') || host.find(':') == colon) &&
                       host.find_first_not_of("0123456789", colon + 1) == host.npos;
  if (hasPort) host = host.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.ends_with('.')) host.remove_suffix(1);
  return lowerCase(std::string(host));
}

bool isLoopback(const std::string& name) {
  in_addr old{};
  in6_addr address{};
  if (inet_pton(AF_INET, name.c_str(), &old) == 1) return ntohl(old.s_addr) >> 24 == 127;
  if (inet_pton(AF_INET6, name.c_str(), &address) == 1) return IN6_IS_ADDR_LOOPBACK(&address);
  return name == "localhost" || name.ends_with(".localhost");
}

}  // namespace

AllowedHosts::AllowedHosts(const std::vector<std::string>& names) {
  for (const std::string& name : names) names_.push_back(nameOf(name));
}

bool AllowedHosts::admits(std::string_view header) const {
  if (header.empty()) return true;  // As from a load balancer's probe, and never from a browser
  const std::string name = nameOf(header);
  return isLoopback(name) || std::ranges::any_of(names_, [&](const std::string& it) {
           return it == name || it == "*";
         });
}

}  // namespace smalti::server
