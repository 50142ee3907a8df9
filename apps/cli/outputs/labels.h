#pragma once

// The names of a classifier's classes, and its likeliest answers.

#include <smalti/value.h>

#include "cli/arguments/arguments.h"

namespace smalti::cli {

struct LikelyClass {
  size_t index;
  double probability;
};

class Labels {
 public:
  /// Those of --labels, or else those that a saved engine keeps, or else none. The file has one
  /// name a line, in UTF-8, with any line ending. Blank lines at the end do not count.
  explicit Labels(const Arguments& arguments);

  /// Adds those of --labels to an engine's notes.
  void keepIn(std::map<std::string, std::string>& notes) const;

  /// Throws if --labels is given and no output has, or can have, as many classes.
  void check(const std::vector<Value>& outputs) const;
  void check(const std::vector<Port>& outputs) const;

  /// The rows of scores, one for each label, that an output holds. Zero if it holds none.
  int64_t rowsIn(const Value& output) const;
  /// The five likeliest of a row, or none if a score is NaN. Scores that are not probabilities go
  /// through a softmax.
  std::vector<LikelyClass> likeliest(const Tensor& scores, int64_t row) const;

  const std::string& operator[](size_t index) const { return names_[index]; }

 private:
  bool holdsScores(const Value& output) const;
  void refuse(const auto& outputs) const;

  std::string file_;
  std::vector<std::string> names_;
};

}  // namespace smalti::cli
