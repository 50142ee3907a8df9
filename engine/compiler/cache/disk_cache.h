#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "engine/runtime/loading/store.h"
#include "engine/support/digest.h"

namespace smalti::internal::engine {

/// Bytes by key, kept between processes, any number of which may share a folder. Only this very
/// build of the engine finds what it wrote, and only for the same user. An entry is never changed,
/// but only replaced or removed. Nothing here fails: a damaged entry is a missing one, and a folder
/// that cannot be written stays empty.
class DiskCache {
 public:
  /// An empty `folder` keeps nothing.
  explicit DiskCache(std::string folder, int64_t mostBytes = 512 << 20)
      : folder_(std::move(folder)), mostBytes_(mostBytes) {}

  // These two are in $SMALTI_CACHE_DIR, or else in smalti/ in the user's cache folder.

  /// Code, records and the tuner's choices.
  static DiskCache ofKernels();
  /// Of $SMALTI_WEIGHT_CACHE_MB megabytes, or else of 8 GiB.
  static DiskCache ofWeights();

  bool keepsAny() const { return !folder_.empty() && mostBytes_ > 0; }
  bool holds(std::string_view key) const;
  /// A mapping of the entry, which outlives its removal.
  std::optional<importers::FileBytes> read(std::string_view key) const;
  std::optional<Store::Unread> open(std::string_view key) const;
  void write(std::string_view key, std::string_view bytes) const;

  /// Removes the entries used longest ago until `bytes` more fit; or returns false, if those would
  /// take over half of it. One write in 256 calls this too.
  bool makeRoom(int64_t bytes = 0) const;

 private:
  /// Empty if nothing can be kept.
  std::string pathOf(std::string_view key) const;

  /// Without a look at its checksum, which follows these bytes.
  std::optional<importers::FileBytes> map(std::string_view key) const;

  std::string folder_;
  int64_t mostBytes_;
};

}  // namespace smalti::internal::engine
