#pragma once

#include <atomic>

#include "engine/compiler/service/program_loader.h"
#include "engine/compiler/service/weight_store.h"

namespace smalti::internal::engine {

/// Throws unless a graph can be compiled for `target` with these settings.
void checkSettings(const Settings& settings, const codegen::Target& target);

/// What all the graphs of one model are compiled with, so that they share programs and weights.
struct CompileService {
  CompileService(std::shared_ptr<const Device> device, Settings settings);

  const std::shared_ptr<const Device> device;
  const Settings settings;
  ProgramLoader loader;
  WeightStore weights;
  std::atomic<int> buckets = 0;  ///< That have been made, of any graph
};

}  // namespace smalti::internal::engine
