#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "engine/support/digest.h"

namespace smalti::internal::engine {

/// Tells this build of the engine from every other; empty if the linker left no means to.
const std::string& buildDigest();

/// Bytes by key, kept between processes, any number of which may share a folder. Only this very
/// build of the engine finds what it wrote. Nothing here fails: a damaged entry is a missing one,
/// and a folder that cannot be written stays empty.
class DiskCache {
 public:
  /// An empty `folder` keeps nothing.
  explicit DiskCache(std::string folder, int64_t mostBytes = 512 << 20)
      : folder_(std::move(folder)), mostBytes_(mostBytes) {}

  /// In $SMALTI_CACHE_DIR, or else in smalti/ in the user's cache folder.
  static DiskCache standard();

  std::optional<std::string> read(std::string_view key) const;
  void write(std::string_view key, std::string_view bytes) const;

  /// Over its size, removes the entries used longest ago. One write in 256 calls this.
  void trim() const;

 private:
  /// Empty if nothing can be kept.
  std::string pathOf(std::string_view key) const;

  std::string folder_;
  int64_t mostBytes_;
};

}  // namespace smalti::internal::engine
