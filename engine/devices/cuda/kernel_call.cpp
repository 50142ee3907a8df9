#include "engine/devices/cuda/kernel_call.h"

#include <algorithm>
#include <array>
#include <limits>

#include "engine/devices/cuda/module.h"
#include "engine/devices/cuda/tensor_map.h"
#include "ops/error.h"

namespace smalti::engine::cuda {

KernelCall::KernelCall(const Launch& launch)
    : launch_(launch), tensorMaps_(launch.tensorMaps.size()) {
  if (launch.blocks > std::numeric_limits<int32_t>::max()) {
    ops::unsupported("{}: {} blocks are more than a grid holds", launch.label, launch.blocks);
  }
  for (uint64_t& word : launch_.words) arguments_.push_back(&word);
  for (CUtensorMap& map : tensorMaps_) arguments_.push_back(&map);
  encodeTensorMaps();
}

void KernelCall::rebind(const Launch& launch) {
  std::copy(launch.words.begin(), launch.words.end(), launch_.words.begin());
  launch_.blocks = launch.blocks;
  launch_.tensorMaps = launch.tensorMaps;
  encodeTensorMaps();
}

void KernelCall::encodeTensorMaps() try {
  for (size_t i = 0; i < tensorMaps_.size(); ++i) {
    const BoundTensorMap& map = launch_.tensorMaps[i];
    encodeTensorMap(tensorMaps_[i], map, launch_.addressOf(map));
  }
} catch (const ops::Error& error) {
  ops::internalError("{}: {}", launch_.label, error.what());
}

CUfunction KernelCall::function() const {
  return static_cast<const LoadedKernel&>(*launch_.function).function;
}

void KernelCall::start(CUstream stream, bool early) {
  std::array<CUlaunchAttribute, 2> attributes{};
  CUlaunchConfig config{};
  config.gridDimX = launch_.blocks;
  config.blockDimX = launch_.threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = launch_.localBytes;
  config.hStream = stream;
  config.attrs = attributes.data();
  if (launch_.cluster > 1) {
    CUlaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim.x = launch_.cluster;
    cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1;
  }
  if (early) {
    CUlaunchAttribute& dependent = attributes[config.numAttrs++];
    dependent.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    dependent.value.programmaticStreamSerializationAllowed = 1;
  }
  check(driver().cuLaunchKernelEx(&config, function(), arguments_.data(), nullptr), "launching");
}

void KernelCall::update(CUgraphExec graph, CUgraphNode node) {
  CUDA_KERNEL_NODE_PARAMS parameters{};
  parameters.func = function();
  parameters.gridDimX = launch_.blocks;
  parameters.blockDimX = launch_.threads;
  parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1;
  parameters.sharedMemBytes = launch_.localBytes;
  parameters.kernelParams = arguments_.data();
  check(driver().cuGraphExecKernelNodeSetParams(graph, node, &parameters), "rebinding");
}

void KernelCall::check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return;
  ops::internalError("{} {} ({} blocks of {} threads, clusters of {}, {} shared bytes): {}", action,
                     launch_.label, launch_.blocks, launch_.threads, launch_.cluster,
                     launch_.localBytes, toString(result));
}

}  // namespace smalti::engine::cuda
