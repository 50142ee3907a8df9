#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <string_view>

namespace smalti::internal::importers {

/// A file that has no name until it is whole. If it is never published, even because the process
/// is killed, nothing is left of it, and any earlier file at its path is as it was.
class DraftFile {
 public:
  explicit DraftFile(std::filesystem::path path);
  DraftFile(const DraftFile&) = delete;
  ~DraftFile();

  int descriptor() const { return descriptor_; }
  void write(uint64_t offset, std::string_view bytes) const;

  /// Puts files that belong together at their paths, once every one is safely on the disk.
  static void publish(std::initializer_list<DraftFile*> drafts);

 private:
  std::filesystem::path unusedName() const;
  void takeInterimName();
  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path
      interim_;  ///< Its name for a moment, since only a rename can replace a file
  int descriptor_ = -1;
};

}  // namespace smalti::internal::importers
