#pragma once

// The samples of `run` and `compare`, in order, each read on another thread before its turn.

#include <smalti/value.h>

#include "cli/arguments/arguments.h"

namespace smalti::cli {

struct Sample {
  std::string name;
  std::vector<std::string> files;  ///< That its inputs come from
  std::vector<Value> inputs;
  std::optional<Error> error;  ///< Why it could not be read, or run
};

/// Whether the command line names samples, and not just the inputs of one run.
bool hasSamples(const Arguments& arguments, const std::vector<Port>& ports);

class SampleStream {
 public:
  /// The -i flags' files and literals go to every sample, and its own files fill the other ports.
  /// It reads at least `ahead` samples before they are asked for, unless they are huge.
  SampleStream(const Arguments& arguments, const std::vector<Port>& ports, int64_t ahead);
  ~SampleStream();

  /// Nothing at the end.
  std::optional<Sample> next();

  /// Counts a sample for the progress bar, and reports its error if it has one.
  void finish(const Sample& sample);
  /// Says how many samples failed, if any did. Throws if there were none at all.
  Exit conclude() const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

/// Of the elements of its inputs.
int64_t bytesOf(const Sample& sample);

/// Does `work`, and keeps in the sample an error that is the sample's fault.
void attempt(Sample& sample, const std::function<void()>& work);

}  // namespace smalti::cli
