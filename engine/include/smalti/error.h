#pragma once

#include <stdexcept>
#include <string>

#include "smalti/export.h"

namespace smalti {

enum class ErrorKind {
  InvalidInput,  ///< A model, a tensor or an option is wrong.
  Unsupported,   ///< It is valid, and this version or this machine cannot run it.
  Internal,      ///< A bug in Smalti, or a failure of the driver or the machine.
  Stopped,       ///< The caller stopped the run: see RunOptions.
};

/// The one exception that the library throws.
class SMALTI_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace smalti
