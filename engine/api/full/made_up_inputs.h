#pragma once

// What building an engine does in place of the samples that it was not given.

#include "engine/api/full/compiling.h"

namespace smalti::detail {

/// Whether it is a tensor whose every dimension has a limit.
bool isLimited(const Port& port);

/// Throws the error for an input whose value cannot be made up.
[[noreturn]] void requireValue(const engine::LoadedModel& model, engine::SlotId input);

/// Inputs within the ranges. A trace takes sizes that have always been equal to be one, so these
/// differ where they can. Zeros find nothing in a search, and the other values find something.
std::vector<std::vector<Tensor>> madeUpSamples(const std::vector<Port>& ports);

/// A failure on inputs that the user did not give says nothing against the model, unless all fail.
class MadeUpTrials {
 public:
  void attempt(const std::function<void()>& work);
  /// Warns if any has failed, and throws if all have.
  void report(const Options& options) const;

 private:
  bool hasSucceeded_ = false;
  std::string failure_;
};

}  // namespace smalti::detail
