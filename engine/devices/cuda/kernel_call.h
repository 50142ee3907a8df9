#pragma once

#include "engine/devices/cuda/driver.h"
#include "engine/devices/launch.h"

namespace smalti::engine::cuda {

/// A Launch as the driver takes it. Its errors name the kernel, and it needs a current context.
class KernelCall {
 public:
  explicit KernelCall(const Launch& launch);
  KernelCall(KernelCall&&) noexcept = default;

  const Launch& launch() const { return launch_; }

  /// Takes other addresses. Allocates nothing.
  void rebind(const Launch& launch);

  /// With `early`, the kernel may start before the one ahead of it on `stream` has ended.
  void start(CUstream stream, bool early);

  /// Gives this call's arguments to the node that captured it.
  void update(CUgraphExec graph, CUgraphNode node);

  void check(CUresult result, std::string_view action) const;

 private:
  void encodeTensorMaps();
  CUfunction function() const;

  Launch launch_;
  std::vector<CUtensorMap> tensorMaps_;
  std::vector<void*> arguments_;  ///< Point into the two above
};

}  // namespace smalti::engine::cuda
