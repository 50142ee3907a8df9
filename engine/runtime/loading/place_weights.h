#pragma once

#include "engine/runtime/loading/loader.h"

namespace smalti::internal::engine {

/// Where each weight then lies; or nothing, if one is in no store and `maker` is null. A CPU reads
/// a large one where the model or a store has it, and the rest share an allocation.
std::optional<std::vector<Memory>> placeOnDevice(std::span<const Weight> weights,
                                                 const Device& device,
                                                 std::span<Store* const> stores, WeightMaker* maker,
                                                 bool keeps);

}  // namespace smalti::internal::engine
