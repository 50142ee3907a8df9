#pragma once

#include <smalti/files.h>

#include "cli/inputs/sample_stream.h"
#include "cli/outputs/labels.h"

namespace smalti::cli {

/// Whether -o names a file of JSON lines, and not a folder.
bool isJsonLines(const std::string& output);

/// The results of many samples. Each is a line of JSON, on the standard output or in -o's file. If
/// -o is a folder, the lines go to samples.jsonl there, and each output of numbers to NAME.npy.
class Results {
 public:
  /// Opens the lines' file, so that a bad one is refused before the runs.
  Results(const Arguments& arguments, std::vector<Port> ports, Labels labels);

  /// Gives the sample an error if its outputs cannot be stacked on the earlier ones.
  void add(Sample& sample, const std::vector<Value>& outputs);
  /// Until this, no file has changed. If every sample has failed, none does.
  void publish();

 private:
  struct Stack {
    std::string path;
    Shape shape;  ///< Of the output
    std::optional<TensorStack> file;
  };

  void protect(const std::string& input) const;
  void checkStackable(const std::vector<Value>& outputs) const;
  void stack(const std::vector<Value>& outputs);
  std::string membersOf(const std::vector<Value>& outputs) const;

  std::vector<Port> ports_;
  Labels labels_;
  std::string linesPath_;
  std::optional<NewFile> lines_;
  std::map<size_t, Stack> stacks_;     ///< By output
  std::vector<std::string> replaced_;  ///< The files that exist already
  int64_t samples_ = 0, rows_ = 0;
};

}  // namespace smalti::cli
