#include "engine/devices/cuda/kernel_call.h"

#include <algorithm>
#include <limits>

#include "engine/devices/cuda/module.h"
#include "engine/devices/cuda/tensor_map.h"
#include "ops/support/error.h"

namespace smalti::internal::engine::cuda {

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

CUDA_KERNEL_NODE_PARAMS KernelCall::parameters() {
  CUDA_KERNEL_NODE_PARAMS parameters{};
  parameters.func = static_cast<const LoadedKernel&>(*launch_.function).function;
  parameters.gridDimX = launch_.blocks;
  parameters.blockDimX = launch_.threads;
  parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1;
  parameters.sharedMemBytes = launch_.localBytes;
  parameters.kernelParams = arguments_.data();
  return parameters;
}

CUlaunchAttribute KernelCall::clusterAttribute() const {
  CUlaunchAttribute cluster{};
  cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  cluster.value.clusterDim = {static_cast<unsigned>(launch_.cluster), 1, 1};
  return cluster;
}

void KernelCall::start(CUstream stream) {
  const CUDA_KERNEL_NODE_PARAMS call = parameters();
  CUlaunchAttribute cluster = clusterAttribute();
  const CUlaunchConfig config{.gridDimX = call.gridDimX,
                              .gridDimY = call.gridDimY,
                              .gridDimZ = call.gridDimZ,
                              .blockDimX = call.blockDimX,
                              .blockDimY = call.blockDimY,
                              .blockDimZ = call.blockDimZ,
                              .sharedMemBytes = call.sharedMemBytes,
                              .hStream = stream,
                              .attrs = &cluster,
                              .numAttrs = launch_.cluster > 1 ? 1U : 0U};
  check(driver().cuLaunchKernelEx(&config, call.func, call.kernelParams, nullptr), "launching");
}

CUgraphNode KernelCall::addTo(CUgraph graph) {
  const CUDA_KERNEL_NODE_PARAMS call = parameters();
  CUgraphNode node = nullptr;
  check(driver().cuGraphAddKernelNode(&node, graph, nullptr, 0, &call), "recording");
  if (launch_.cluster > 1) {
    const CUlaunchAttribute cluster = clusterAttribute();
    check(driver().cuGraphKernelNodeSetAttribute(node, cluster.id, &cluster.value), "recording");
  }
  return node;
}

void KernelCall::update(CUgraphExec graph, CUgraphNode node) {
  const CUDA_KERNEL_NODE_PARAMS call = parameters();
  check(driver().cuGraphExecKernelNodeSetParams(graph, node, &call), "rebinding");
}

void KernelCall::check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return;
  ops::internalError("{} {} ({} blocks of {} threads, clusters of {}, {} shared bytes): {}", action,
                     launch_.label, launch_.blocks, launch_.threads, launch_.cluster,
                     launch_.localBytes, toString(result));
}

}  // namespace smalti::internal::engine::cuda
