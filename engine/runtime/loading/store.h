#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "importers/files/file_bytes.h"

namespace smalti::internal::engine {

/// Holds what compiling has made: a saved engine that is being read or written, or the disk cache.
/// A key names all that its entry depends on, but the build of the engine. A damaged entry is a
/// missing one. Safe to use from several threads.
class Store {
 public:
  enum class Kind : uint8_t {
    Code,
    Record,  ///< See records.h
    Weights,
    Choice,  ///< The position of a tuned kernel's fastest candidate
  };
  /// An entry that has not been read or checked yet. Any thread may use it.
  struct Unread {
    size_t bytes;
    std::function<void(size_t offset, std::span<char> into)> read;
    /// Whether that is the digestOfPieces of what should have been read.
    std::function<bool(const std::string& digest)> isRight;
  };

  virtual ~Store() = default;

  /// The bytes are aligned as a tensor's are, and may not be written.
  virtual std::optional<importers::FileBytes> find(Kind kind, const std::string& key) = 0;
  /// Whether `find` is likely to succeed.
  virtual bool holds(Kind kind, const std::string& key) const = 0;
  /// For weights that go to a GPU, and need never be whole in the host's memory.
  virtual std::optional<Unread> open(const std::string&) { return std::nullopt; }

  /// Whether it will keep weights of so many bytes in all.
  virtual bool makeRoom(int64_t) { return false; }
  /// Whether it wants the recipe of a weight that it has no room for: see packing.h.
  virtual bool wantsRecipe(const std::string&) const { return false; }
  virtual void keep(Kind, const std::string&, std::string_view) {}
};

}  // namespace smalti::internal::engine
