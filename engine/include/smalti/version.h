#pragma once

#include <string_view>

#include "smalti/export.h"

namespace smalti {

/// That of the library which the process has loaded: "0.1.0".
SMALTI_API std::string_view version();

}  // namespace smalti
