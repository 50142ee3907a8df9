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
  using Receiver = std::function<void(size_t offset, std::string_view piece)>;

  virtual ~Store() = default;

  /// The bytes are aligned as a tensor's are, and may not be written.
  virtual std::optional<importers::FileBytes> find(Kind kind, const std::string& key) = 0;
  /// Whether `find` is likely to succeed.
  virtual bool holds(Kind kind, const std::string& key) const = 0;
  /// Gives weights in pieces, which may pass through `buffer`. If it returns false, they are void.
  virtual bool stream(const std::string& key, std::span<char>, const Receiver& receive) {
    const std::optional<importers::FileBytes> whole = find(Kind::Weights, key);
    if (whole) receive(0, whole->text());
    return whole.has_value();
  }

  /// Whether it will keep weights of so many bytes in all.
  virtual bool makeRoom(int64_t) { return false; }
  virtual void keep(Kind, const std::string&, std::string_view) {}
};

}  // namespace smalti::internal::engine
