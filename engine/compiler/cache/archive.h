#pragma once

#include <optional>
#include <string>

#include "importers/files/file_bytes.h"

namespace smalti::internal::engine {

/// Where compilation looks before it makes code, packed weights or a choice of schedule, and what
/// it tells afterwards: a saved engine being read, or one being written. A key names all that its
/// entry depends on, but the build of the engine. Safe to use from several threads.
class Archive {
 public:
  enum class Kind : uint8_t { Code, Weights, Choice };

  virtual ~Archive() = default;
  /// The bytes are aligned as a tensor's are.
  virtual std::optional<importers::FileBytes> find(const std::string& key) const = 0;
  virtual void keep(Kind kind, const std::string& key, std::string_view bytes) = 0;
  /// The position of a tuned kernel's fastest candidate, as the tuner stores it.
  virtual std::optional<std::string> findChoice(const std::string& key) = 0;
};

}  // namespace smalti::internal::engine
