#pragma once

#include "importers/script/script.h"

namespace smalti::internal::importers {

/// For each slot, whether its elements decide which way a branch goes or how often a loop runs.
std::vector<bool> slotsThatSteer(const Script& script);

}  // namespace smalti::internal::importers
