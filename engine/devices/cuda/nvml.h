#pragma once

// Finds NVIDIA's GPUs through its management library, which does not start CUDA.

#include <vector>

#include "codegen/target/nvidia_gpu.h"

namespace smalti::internal::engine::cuda {

struct Card {
  std::string name;
  std::string uuid;
  codegen::NvidiaGpu model;
};

/// For each of CUDA's ordinals, under CUDA_VISIBLE_DEVICES, a card of each model that it may be.
/// There are several on a machine with several models, since by default CUDA ranks them by a rule
/// of its own. Gives nothing if NVML is missing or fails.
std::optional<std::vector<std::vector<Card>>> visibleCards();

}  // namespace smalti::internal::engine::cuda
