#pragma once

#include <smalti/value.h>

namespace smalti::cli {

/// Where -o puts a model's outputs. An empty name keeps nothing.
class OutputFolder {
 public:
  /// Makes the folder, so that a bad one is refused before the run.
  OutputFolder(const std::string& folder, const std::vector<Port>& ports);

  const std::filesystem::path& fileOf(size_t output) const { return files_[output]; }

  /// A tensor goes to NAME.npy, and a sequence to the folder NAME.npy as 0.npy, 1.npy and so on.
  void write(const std::vector<Value>& outputs) const;
  void write(const std::vector<Tensor>& outputs) const {
    write(std::vector<Value>(outputs.begin(), outputs.end()));
  }

 private:
  std::vector<std::filesystem::path> files_;
};

}  // namespace smalti::cli
