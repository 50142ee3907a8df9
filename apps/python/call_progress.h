#pragma once

#include <smalti/model.h>

#include <optional>
#include <utility>

#include "../common/progress.h"

namespace smalti::python {

/// Shows the progress of one call into the library, on this thread.
class CallProgress {
 public:
  /// For a run. Most are too short to pay for a timer, so it starts only if the run compiles, and
  /// only for a model whose options were given to the other constructor.
  CallProgress() = default;

  /// For a call that takes `options`. It starts now, if it is wanted.
  CallProgress(Options& options, bool isWanted) {
    if (!isWanted) return;
    progress_.emplace();
    options.onProgress = Progress::report;
    options.mayCompile = [] {
      if (current != nullptr && !current->progress_) current->progress_.emplace();
      return true;
    };
  }

  CallProgress(const CallProgress&) = delete;
  ~CallProgress() { current = outer_; }

 private:
  static inline thread_local CallProgress* current = nullptr;
  CallProgress* outer_ = std::exchange(current, this);
  std::optional<Progress> progress_;
};

}  // namespace smalti::python
