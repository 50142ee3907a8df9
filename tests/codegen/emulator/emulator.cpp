#include "tests/codegen/emulator/emulator.h"

#include <algorithm>

#include "tests/codegen/emulator/machine.h"

namespace smalti::internal::emulator {
namespace {

void verifyGeometry(const HostKernel& kernel, const Launch& launch) {
  constexpr int64_t mostSharedBytes = 227 * 1024;
  const auto require = [&](bool condition, std::string_view rule) {
    if (condition) return;
    internalError("cannot launch {} blocks of {} threads and {} shared bytes in clusters of {}: {}",
                  launch.blocks, launch.threads, launch.sharedBytes, launch.cluster, rule);
  };
  require(launch.blocks > 0 && launch.blocks <= INT32_MAX, "the grid is empty or too large");
  require(launch.threads > 0 && launch.threads <= 1024 && launch.threads % launch.warpThreads == 0,
          "a block is whole warps, of at most 1024 threads in all");
  require(launch.cluster > 0 && launch.cluster <= 8 && launch.blocks % launch.cluster == 0,
          "the grid is whole clusters of at most 8 blocks");
  require(launch.sharedBytes <= mostSharedBytes, "a block has at most 227 KiB");
  require(launch.threads == kernel.requiredThreads.value_or(launch.threads) &&
              launch.threads <= kernel.mostThreads.value_or(launch.threads) &&
              launch.cluster == kernel.requiredCluster.value_or(launch.cluster),
          "the function declares other launch bounds");
}

std::vector<uint64_t> argumentsOf(const HostKernel& kernel, const Launch& launch) {
  std::vector<uint64_t> arguments;
  const auto pass = [&](Parameter::Kind kind, uint64_t word) -> const Parameter& {
    const size_t position = arguments.size();
    if (position >= kernel.parameters.size() || kernel.parameters[position].kind != kind) {
      internalError("argument {} does not match the function's parameters", position);
    }
    arguments.push_back(word);
    return kernel.parameters[position];
  };
  for (const GlobalBuffer& buffer : launch.buffers) {
    const Parameter& parameter = pass(Parameter::Pointer, reinterpret_cast<uintptr_t>(buffer.data));
    if (parameter.nonCoherent && launch.dependent && !buffer.constant) {
      internalError("buffer {} is noalias readonly, so loads may move above griddepcontrol.wait",
                    arguments.size() - 1);
    }
  }
  for (const int64_t integer : launch.integers) pass(Parameter::Integer, integer);
  for (const TensorMapDescriptor& map : launch.tensorMaps) {
    verify(map);
    pass(Parameter::TensorMap, reinterpret_cast<uintptr_t>(&map));
  }
  if (arguments.size() < kernel.parameters.size()) {
    internalError("{} arguments for {} parameters", arguments.size(), kernel.parameters.size());
  }
  return arguments;
}

void runGrid(const HostKernel& kernel, const Launch& launch) {
  verifyGeometry(kernel, launch);
  const std::vector<uint64_t> arguments = argumentsOf(kernel, launch);
  const int64_t clusters = launch.blocks / launch.cluster;
  for (int64_t turn = 0; turn < clusters; ++turn) {
    const int64_t index = launch.seed % 2 == 0 ? turn : clusters - 1 - turn;
    Cluster cluster{.kernel = kernel,
                    .launch = launch,
                    .randomState = (launch.seed * clusters + index + 1) * 0x9e3779b97f4a7c15U,
                    .liveThreads = launch.cluster * launch.threads};
    cluster.dispatchPacket[3] = launch.blocks * launch.threads;
    for (int rank = 0; rank < launch.cluster; ++rank) {
      cluster.blocks.emplace_back(cluster, index * launch.cluster + rank);
    }
    runCluster(cluster, arguments.data());
  }
}

}  // namespace

EmulatedKernel::EmulatedKernel(std::string ir)
    : code_(std::make_shared<HostKernel>(std::move(ir))) {}

void EmulatedKernel::run(const Launch& launch) const {
  try {
    runGrid(*code_, launch);
  } catch (const ops::Error& error) {
    internalError("kernel {}, seed {}: {}", code_->name, launch.seed, error.what());
  }
}

}  // namespace smalti::internal::emulator
