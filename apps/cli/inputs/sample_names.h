#pragma once

#include <smalti/model.h>

#include <deque>
#include <optional>

namespace smalti::cli {

/// The samples that files, folders and "-", a list on the standard input, stand for. The list is
/// read only as far as it is needed, so it may be endless.
class SampleNames {
 public:
  /// Throws for a folder that holds no sample.
  SampleNames(const std::vector<std::string>& sources, std::vector<Port> ports);

  /// Nothing at the end, or if it would have to wait for the list and may not.
  std::optional<std::string> next(bool mayWait);
  /// Of all the samples. Nothing if there is a list.
  std::optional<int64_t> count() const { return count_; }

 private:
  std::vector<std::string> expand(const std::string& source) const;
  /// Takes in the lines that one read of the list completes.
  void readList();

  std::vector<Port> ports_;
  std::deque<std::string> names_;  ///< "-" stands for the rest of the list
  std::optional<int64_t> count_;
  std::string unfinishedLine_;
  bool isAtStart_ = true;
};

}  // namespace smalti::cli
