#pragma once

#include <set>

#include "served_model.h"

namespace smalti::server {

using ServedModels = std::vector<ServedModel*>;

/// Every model in the folder, loaded. It never changes.
class Repository {
 public:
  /// Throws if there is none, or one cannot be loaded.
  Repository(const Settings& settings, MemoryBudget& budget);

  /// By name, and then by version.
  ServedModels all() const;
  /// The oldest first; none, if there is no such model.
  ServedModels versionsOf(std::string_view name) const;

 private:
  std::vector<std::unique_ptr<ServedModel>> models_;
};

using Versions = std::set<uint64_t>;

/// Those of a model's versions that the `version_policy` in Triton's `config` file selects; all of
/// them if there is no such file or policy. Throws if the policy cannot be obeyed.
Versions versionsToServe(const std::filesystem::path& config, Versions present);

}  // namespace smalti::server
