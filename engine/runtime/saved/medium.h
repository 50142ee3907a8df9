#pragma once

#include <memory>
#include <span>

#include "importers/files/file_bytes.h"

namespace smalti::internal::engine::saved {

/// Where a saved engine lies. The ranges that it is given are within it. Safe to use from several
/// threads.
class Medium {
 public:
  virtual ~Medium() = default;

  virtual size_t size() const = 0;
  /// The bytes are aligned as a tensor's are, and may not be written.
  virtual importers::FileBytes read(size_t offset, size_t size) const = 0;
  virtual void readInto(std::span<char> bytes, size_t offset) const = 0;
  /// Throws if it is known to have been written to since it was opened.
  virtual void checkUnchanged() const {}
};

/// What is read is a private copy: see InputFile.
std::unique_ptr<Medium> inFile(const std::filesystem::path& path);

/// What is read stays where it is, if that is aligned well enough.
std::unique_ptr<Medium> inMemory(importers::FileBytes bytes);

}  // namespace smalti::internal::engine::saved
