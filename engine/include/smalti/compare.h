#pragma once

// Judging a changed model, such as a quantised one, against its original.

#include <optional>

#include "smalti/model.h"

namespace smalti {

struct OutputError {
  std::string name;
  double relativeError = 0;  ///< L2, over all the samples
  double cosine = 1;         ///< The lowest of any sample
};

/// In how many cases the two models give the same answer.
struct Agreement {
  int64_t same = 0;
  int64_t total = 0;
};

struct OutputComparison {
  std::string name;
  ElementType type;                  ///< The original's
  std::optional<OutputError> error;  ///< Unless it holds strings
  /// For floats, the rows whose greatest element is in the same place: top-1 agreement. It counts
  /// nothing unless the output is [C], [N,C] or [N,T,C], with C over 1 and perhaps more dimensions
  /// of size 1. For any other type, the elements that are equal.
  Agreement agreement;
};

struct SampleComparison {
  std::string name;
  double relativeError = 0;  ///< Its worst output's
  /// The first case in which the models do not agree, for people: "class 3 became class 5". It is
  /// empty if there is none.
  std::string change;
};

/// Relative L2 errors round a node of the original.
struct NodeError {
  std::string node;
  /// Of its result, when the changed model's node is given the original's values as its inputs.
  double added = 0;
  // In a whole run, of its worst input and of its result.
  double before = 0;
  double after = 0;
};

struct ComparisonReport {
  std::vector<OutputComparison> outputs;
  std::vector<SampleComparison> samples;  ///< All of them, the worst first
  /// Those that add error, the most first. They are measured on the worst sample, wherever both
  /// models have a value of the same name and shape.
  std::vector<NodeError> nodes;
  std::string whyNoNodes;  ///< If they were asked for, and an output errs, but there are none
};

/// Runs two models side by side, a sample at a time. Their ports are tensors, and are paired by
/// name or, if the names differ, by position. The original runs in its own types, whatever
/// Options::precision is.
class SMALTI_API ModelComparison {
 public:
  ModelComparison(const std::filesystem::path& original, const std::filesystem::path& changed,
                  const Options& options);
  ModelComparison(ModelComparison&&) noexcept;
  ~ModelComparison();

  const Model& original() const;
  const Model& changed() const;

  /// Takes host tensors for the original, and rounds floats to the changed model's types. It may
  /// keep them, so leave them as they are. A sample for which it throws is not counted.
  void add(const std::string& name, const std::vector<Tensor>& inputs);

  /// `withNodes` compiles three more models, which have every shared value as an output.
  ComparisonReport finish(bool withNodes = true) &&;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

/// The errors of the outputs of numbers alone, on Options::samples.
SMALTI_API std::vector<OutputError> compareModels(const std::filesystem::path& original,
                                                  const std::filesystem::path& changed,
                                                  const Options& options);

}  // namespace smalti
