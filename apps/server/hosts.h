#pragma once

// A page can point its own site's name at 127.0.0.1 (DNS rebinding), and then read a local server
// as if it were that site. Only the Host header gives it away.

#include <string>
#include <vector>

namespace smalti::server {

/// Which values of the Host header the server answers to. Ports and case do not count.
class AllowedHosts {
 public:
  /// Loopback's names and addresses are allowed besides `names`, of which "*" allows any.
  explicit AllowedHosts(const std::vector<std::string>& names);

  bool admits(std::string_view header) const;

 private:
  std::vector<std::string> names_;
};

}  // namespace smalti::server
