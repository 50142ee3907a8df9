#pragma once

#include <unordered_set>

#include "codegen/tile/program.h"

namespace smalti::internal::codegen {

/// The statements before which a consumer's threads must wait for each other: those that touch an
/// ordered buffer which has been stored to since the last such wait, or that store to one which has
/// been loaded from. Buffers are told apart, and their elements are not.
std::unordered_set<const Statement*> placeBarriers(const Program& program);

}  // namespace smalti::internal::codegen
