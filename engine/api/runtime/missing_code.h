#pragma once

// What libsmalti-runtime says where libsmalti would compile.

#include "engine/api/common/bridge.h"

namespace smalti::detail {

/// Errors that say what an engine lacks, and name the command that builds it again with that.
class MissingCode {
 public:
  explicit MissingCode(std::shared_ptr<const engine::saved::Reader> file)
      : file_(std::move(file)) {}

  /// The command, with the engine's own targets, any `target` that it lacks, and these flags.
  std::string command(std::string_view flags = "", const std::string& target = "") const;

  /// The whole error for a `lack`, unless that comes of damage to the file.
  [[noreturn]] void refuse(std::string_view lack, std::string_view flags = "",
                           const std::string& target = "") const;

  /// Refuses whatever it is asked of that model.
  std::shared_ptr<engine::ModelCompiler> asCompiler(const engine::ModelRecord& record) const;

 private:
  std::shared_ptr<const engine::saved::Reader> file_;
};

}  // namespace smalti::detail
