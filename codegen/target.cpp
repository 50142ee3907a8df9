#include "codegen/target.h"

#include <llvm-c/TargetMachine.h>
#include <unistd.h>

#include <algorithm>

#include "codegen/llvm/messages.h"
#include "ops/error.h"

namespace smalti::codegen {
namespace {

constexpr int64_t kibibyte = 1024;

struct NvidiaModel {
  int capability;
  int sharedKibibytes;  ///< The most that one block may ask for
  int multiprocessors;  ///< Of a typical card
};

constexpr NvidiaModel nvidiaModels[] = {{70, 96, 80},   {75, 64, 40},    {80, 163, 108},
                                        {86, 99, 84},   {87, 163, 16},   {89, 99, 128},
                                        {90, 227, 132}, {100, 227, 148}, {120, 99, 170}};

Target x86Target(std::string processor, std::string features, int threads) {
  Target target{.processor = std::move(processor),
                .features = std::move(features),
                .processors = std::max(threads, 1)};
  const auto has = [&](const char* feature) {
    return (target.features + ",").find(feature) != std::string::npos;
  };
  const bool avx512 = has("+avx512f,") && has("+avx512vl,");
  target.vectorBytes = avx512 ? 64 : has("+avx,") ? 32 : 16;
  target.vectorRegisters = avx512 ? 32 : 16;
  target.level1Bytes = 32 * kibibyte;
  target.level2Bytes = (avx512 ? 1024 : 256) * kibibyte;
  return target;
}

}  // namespace

Target hostTarget(int threads) {
  Target target = x86Target(ir::takeMessage(LLVMGetHostCPUName()),
                            ir::takeMessage(LLVMGetHostCPUFeatures()), threads);
  // Some virtual machines do not describe their caches.
  target.level1Bytes = std::max(target.level1Bytes, sysconf(_SC_LEVEL1_DCACHE_SIZE));
  target.level2Bytes = std::max(256 * kibibyte, sysconf(_SC_LEVEL2_CACHE_SIZE));
  return target;
}

Target nvidiaTarget(int capability, int multiprocessors) {
  // PTX for an earlier model runs on a later one, and every card allows 48 KiB.
  const NvidiaModel* model = nullptr;
  for (const NvidiaModel& known : nvidiaModels) {
    if (known.capability <= capability) model = &known;
  }
  if (!model) {
    ops::unsupported("NVIDIA compute capability {}.{} is too old; 7.0 is the earliest supported",
                     capability / 10, capability % 10);
  }
  Target target{
      .architecture = Architecture::Nvidia,
      .processor = fmt::format("sm_{}", model->capability),
      .processors = multiprocessors,
      .warpThreads = 32,
      .sharedBytes = (model->capability == capability ? model->sharedKibibytes : 48) * kibibyte};
  if (capability == 90) {
    target.processor = "sm_90a";
    target.features = "+ptx81";  // For st.async
    target.largestCluster = 8;
    target.matrixUnit = MatrixUnit::Warpgroup;
    target.copyEngine = CopyEngine::TensorMap;
    target.dependentLaunch = true;
  }
  return target;
}

Target namedTarget(std::string_view name) {
  const std::string level3 = "+sse4.1,+avx,+avx2,+fma,+f16c";
  if (name == "x86-64") return x86Target("x86-64", "+sse2", 4);
  if (name == "x86-64-v3") return x86Target("x86-64-v3", level3, 8);
  if (name == "x86-64-v4") {
    return x86Target("x86-64-v4", level3 + ",+avx512f,+avx512vl,+avx512bw,+avx512dq", 16);
  }
  std::string names = "x86-64, x86-64-v3, x86-64-v4";
  for (const NvidiaModel& model : nvidiaModels) {
    Target target = nvidiaTarget(model.capability, model.multiprocessors);
    if (target.processor == name) return target;
    names += ", " + target.processor;
  }
  ops::invalidInput("unknown target \"{}\"; the targets are {}", name, names);
}

}  // namespace smalti::codegen
