#pragma once

// Runs samples together, as the rows of one set of inputs.

#include <smalti/session.h>

#include "cli/inputs/sample_stream.h"

namespace smalti::cli {

/// The most rows for a run: --batch, or else what suits the device and the model. Throws if the
/// model cannot take what --batch asks for.
int64_t batchRowsOf(const Arguments& arguments, const Model& model);

/// Which samples share a run depends on their order and shapes alone, and never on timing.
class Batcher {
 public:
  /// It gets each sample in order, with its outputs unless it has an error.
  using Receiver = std::function<void(Sample& sample, const std::vector<Value>& outputs)>;

  Batcher(const Model& model, int64_t mostRows, Receiver receive);

  /// Runs the batch as soon as it is full, or before a sample that cannot join it.
  void add(Sample sample);
  /// Runs what is left.
  void flush();

 private:
  bool admits(const Sample& sample) const;
  /// The outputs of each of `samples`. Nothing if the run fails, since it does not say for which.
  std::vector<std::vector<Value>> runTogether(const std::vector<const Sample*>& samples);

  Session session_;
  int64_t mostRows_;
  Receiver receive_;
  std::vector<Sample> waiting_;  ///< The first has no error
  int64_t rows_ = 0, bytes_ = 0;
};

}  // namespace smalti::cli
