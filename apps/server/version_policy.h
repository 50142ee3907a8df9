#pragma once

#include <filesystem>
#include <set>

namespace smalti::server {

using Versions = std::set<uint64_t>;

/// Those of a model's versions that the `version_policy` in Triton's `config` file selects; all of
/// them if there is no such file or policy. Throws if the policy cannot be obeyed.
Versions versionsToServe(const std::filesystem::path& config, Versions present);

}  // namespace smalti::server
