#pragma once

#include <array>
#include <span>

#include "importers/files/file_bytes.h"

namespace smalti::internal::importers {

/// A regular file, open for reading. What is read is a private copy: whoever overwrites or
/// truncates the file later changes nothing. Errors are InvalidInput, and do not name the file.
/// Safe to use from several threads.
class InputFile {
 public:
  /// Differs between files, and after a write to one.
  using Version = std::array<int64_t, 5>;

  explicit InputFile(const std::filesystem::path& path);
  InputFile(const InputFile&) = delete;
  ~InputFile();

  // As they were when it was opened.
  size_t size() const { return size_; }
  const Version& version() const { return version_; }
  int descriptor() const { return descriptor_; }

  /// The bytes are aligned as a tensor's are.
  FileBytes read(size_t offset, size_t size) const;
  void readInto(std::span<char> bytes, size_t offset) const;
  /// Enough of its first bytes to tell what it is.
  std::string start() const;
  /// Throws if the file has been written to since it was opened.
  void checkUnchanged() const;

  /// The whole file, at no cost and without a copy. A write to the file shows through, and after a
  /// truncation a read is fatal, so no model that runs may hold this.
  FileBytes map() const;

 private:
  int descriptor_;
  size_t size_ = 0;
  Version version_{};
};

/// The error of a file that does not stay as it is while it is read.
[[noreturn]] void refuseChangedFile();

}  // namespace smalti::internal::importers
