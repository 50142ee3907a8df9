#pragma once

#include "codegen/target/target.h"

namespace smalti::internal::codegen {

/// Whether `host`, which hostTarget gave, has every instruction that code for `target` may use:
/// those of its features, those that its processor's name stands for, and all that they imply.
bool hasInstructionsOf(const Target& host, const Target& target);

}  // namespace smalti::internal::codegen
