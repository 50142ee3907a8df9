#pragma once

// Finds NVIDIA's GPUs through its management library, which does not start CUDA.

#include <optional>
#include <string>
#include <vector>

namespace smalti::internal::engine::cuda {

struct Card {
  std::string name;
  std::string uuid;
  int capability;  ///< 90 for 9.0
};

/// For each of CUDA's ordinals, under CUDA_VISIBLE_DEVICES, a card of each model that it may be.
/// There are several on a machine with several models, since by default CUDA ranks them by a rule
/// of its own. Gives nothing if NVML is missing or fails.
std::optional<std::vector<std::vector<Card>>> visibleCards();

}  // namespace smalti::internal::engine::cuda
