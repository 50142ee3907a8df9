#pragma once

#include "ops/expr/small_formats.h"

namespace smalti::internal::importers {

/// One of the small formats that a model's tensors may have, such as "int4"; or null.
const ops::SmallFormat* formatNamed(std::string_view name);

}  // namespace smalti::internal::importers
