#pragma once

// What becomes of a model's outputs: files, and the names of their likeliest classes.

#include <smalti/value.h>

namespace smalti::cli {

/// Where -o puts a model's outputs. An empty name keeps nothing.
class OutputFolder {
 public:
  /// Makes the folder, so that a bad one is refused before the run.
  OutputFolder(const std::string& folder, const std::vector<Port>& ports);

  /// A tensor goes to NAME.npy, and a sequence to the folder NAME.npy as 0.npy, 1.npy and so on.
  void write(const std::vector<Value>& outputs) const;
  void write(const std::vector<Tensor>& outputs) const {
    write(std::vector<Value>(outputs.begin(), outputs.end()));
  }

 private:
  std::vector<std::filesystem::path> files_;
};

/// One class's name a line, in UTF-8, with any line ending. Blank lines at the end do not count.
std::vector<std::string> readLabels(const std::string& path);

/// Whether `tensor` holds rows of a score for each of so many classes.
bool holdsScores(const Tensor& tensor, size_t classes);

/// The likeliest classes of the first rows. Scores that are not probabilities go through a softmax.
void printTopClasses(const Tensor& scores, const std::vector<std::string>& labels);

}  // namespace smalti::cli
