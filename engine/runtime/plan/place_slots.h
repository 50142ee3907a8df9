#pragma once

#include "engine/runtime/plan/plan.h"

namespace smalti::internal::engine {

/// Sets the slots' offsets, the arena's size and the peak of live bytes. Two slots share bytes only
/// if every access to one happens before the first write to the other.
void placeSlots(Plan& plan);

}  // namespace smalti::internal::engine
