#pragma once

#include <smalti/model.h>

namespace smalti::cli {

/// Where -o puts a model's outputs. An empty name keeps nothing.
class OutputFolder {
 public:
  /// Makes the folder, so that a bad one is refused before the run.
  OutputFolder(const std::string& folder, const std::vector<Port>& ports);

  void write(const std::vector<Tensor>& outputs) const;

 private:
  std::vector<std::filesystem::path> files_;
};

}  // namespace smalti::cli
