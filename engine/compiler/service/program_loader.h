#pragma once

#include <map>

#include "engine/compiler/cache/disk_cache.h"
#include "engine/compiler/service/compiled_kernel.h"

namespace smalti::internal::engine {

/// Why nothing can be compiled for `target` on this machine; empty if it can. Saved code still
/// loads.
std::string obstacleToCompiling(const codegen::Target& target);

/// Turns programs into a device's functions: in parallel, equal programs once, and through the disk
/// cache. A function stays loaded while a CompiledKernel holds it. Any thread may use it.
class ProgramLoader {
 public:
  ProgramLoader(const Device& device, const Settings& settings)
      : device_(device), settings_(settings) {}

  /// Sets each kernel's `function`. Given `onFailure`, a program that cannot be compiled is
  /// reported to it and left without one; otherwise its error is thrown.
  void load(const FusedModel& model, std::span<CompiledKernel* const> kernels,
            const std::function<void(const std::string&)>& onFailure = {});

  const DiskCache& diskCache() const { return diskCache_; }

 private:
  std::string codeFor(const CompiledKernel& kernel, const std::string& key,
                      std::string& warning) const;
  std::shared_ptr<const Function> loadOne(const CompiledKernel& kernel, std::string& warning) const;

  const Device& device_;
  const Settings& settings_;
  DiskCache diskCache_ = DiskCache::standard();
  ForkSafeMutex mutex_;
  std::map<std::string, std::weak_ptr<const Function>> loaded_;  ///< By digest
};

}  // namespace smalti::internal::engine
