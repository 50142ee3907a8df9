#pragma once

#include "engine/devices/common/launch.h"
#include "engine/devices/cuda/driver.h"

namespace smalti::internal::engine::cuda {

/// A Launch as the driver takes it. Its errors name the kernel, and it needs a current context.
class KernelCall {
 public:
  explicit KernelCall(const Launch& launch);
  KernelCall(KernelCall&&) noexcept = default;

  const Launch& launch() const { return launch_; }

  /// Takes other addresses. Allocates nothing.
  void rebind(const Launch& launch);

  void start(CUstream stream);

  /// Adds a node that has no edges yet.
  CUgraphNode addTo(CUgraph graph);
  /// Gives this call's arguments to that node, in a graph instantiated from its own.
  void update(CUgraphExec graph, CUgraphNode node);

  void check(CUresult result, std::string_view action) const;

 private:
  void encodeTensorMaps();
  CUDA_KERNEL_NODE_PARAMS parameters();
  CUlaunchAttribute clusterAttribute() const;

  Launch launch_;
  std::vector<CUtensorMap> tensorMaps_;
  std::vector<void*> arguments_;  ///< Point into the two above
};

}  // namespace smalti::internal::engine::cuda
