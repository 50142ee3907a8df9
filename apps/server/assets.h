#pragma once

// The files of assets/, which the build embeds.

#include <string_view>

namespace smalti::server {

extern const std::string_view pageHtml;
extern const std::string_view pageScript;
extern const std::string_view openApiJson;

}  // namespace smalti::server
