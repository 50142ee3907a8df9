#pragma once

#include "engine/devices/cuda/driver.h"

namespace smalti::internal::engine::cuda {

/// Writes the descriptor of a view that starts at `address`. Allocates nothing.
void encodeTensorMap(CUtensorMap& descriptor, const BoundTensorMap& map, uint64_t address);

}  // namespace smalti::internal::engine::cuda
