#pragma once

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

}  // namespace smalti::server
