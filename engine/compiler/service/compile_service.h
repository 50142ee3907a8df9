#pragma once

#include <atomic>

#include "engine/compiler/cache/disk_cache.h"
#include "engine/compiler/service/weight_store.h"

namespace smalti::internal::engine {

/// Why nothing can be compiled for `target` on this machine; empty if it can. Saved code still
/// loads.
std::string obstacleToCompiling(const codegen::Target& target);

/// Throws unless a graph can be compiled for `target` with these settings.
void checkSettings(const Settings& settings, const codegen::Target& target);

/// What all the graphs of one model are compiled with, so that they share programs and weights. Any
/// thread may use it.
class CompileService {
 public:
  CompileService(std::shared_ptr<const Device> device, Settings settings);

  /// Sets each kernel's `function`: in parallel, equal programs once, and through the disk cache. A
  /// function stays loaded while a CompiledKernel holds it. Given `onFailure`, a program that
  /// cannot be compiled is reported to it and left without one; otherwise its error is thrown.
  void load(std::span<CompiledKernel* const> kernels,
            const std::function<void(const std::string&)>& onFailure = {});

  const std::shared_ptr<const Device> device;
  const Settings settings;
  const DiskCache diskCache = DiskCache::standard();
  WeightStore weights;
  std::atomic<int> buckets = 0;  ///< That have been made, of any graph

 private:
  std::string codeFor(const CompiledKernel& kernel, const std::string& key,
                      std::string& warning) const;
  std::shared_ptr<const Function> loadOne(const CompiledKernel& kernel, std::string& warning) const;

  ForkSafeMutex mutex_;
  std::map<std::string, std::weak_ptr<const Function>> loaded_;  ///< By digest
};

}  // namespace smalti::internal::engine
