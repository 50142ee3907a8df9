#include "smalti/version.h"

namespace smalti {

std::string_view version() { return SMALTI_VERSION; }

}  // namespace smalti
