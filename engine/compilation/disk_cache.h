#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace smalti::engine {

/// A 128-bit hash of a list of texts, in hexadecimal.
std::string digestOf(std::initializer_list<std::string_view> parts);

/// Bytes by key, kept between processes, any number of which may share a folder. Only this very
/// build of the engine finds what it wrote. Nothing here fails: a damaged entry is a missing one,
/// and a folder that cannot be written stays empty.
class DiskCache {
 public:
  /// An empty `folder` keeps nothing.
  explicit DiskCache(std::string folder) : folder_(std::move(folder)) {}

  /// In $SMALTI_CACHE_DIR, or else in smalti/ in the user's cache folder.
  static DiskCache standard();

  std::optional<std::string> read(std::string_view key) const;
  void write(std::string_view key, std::string_view bytes) const;

 private:
  /// Empty if nothing can be kept.
  std::string pathOf(std::string_view key) const;

  std::string folder_;
};

}  // namespace smalti::engine
