#pragma once

// Saved engines, which Model::load opens without compiling.

#include "smalti/model.h"

namespace smalti {

struct BuildOptions {
  /// "sm_90a", "sm_80", "x86-64-v3" and so on, which need no such device, or "native" for
  /// Options::device. ":N" after a name sets its multiprocessors or threads.
  std::vector<std::string> targets = {"native"};
  /// Also saves the weights as each target's kernels want them: a larger file that loads sooner.
  bool packWeights = true;
};

/// Writes `engine`, whose name ends in ".smalti": the model, the precision and shapes of `options`,
/// and code for each target. The precision is for GPUs alone. With Options::tune, the schedules are
/// those that earlier tuned runs left in the disk cache.
SMALTI_API void buildEngine(const std::filesystem::path& model, const std::filesystem::path& engine,
                            const Options& options = {}, const BuildOptions& build = {});

}  // namespace smalti
