#include "codegen/target/target.h"

#include <unistd.h>

#include <algorithm>
#include <vector>

#include "codegen/target/cpu_features.h"
#include "codegen/target/nvidia_gpu.h"
#include "ops/support/error.h"
#include "ops/support/lists.h"

namespace smalti::internal::codegen {
namespace {

constexpr int64_t kibibyte = 1024;

enum NvidiaFeature : uint8_t {
  Tanh = 1,
  AsyncCopy = 2,
  DependentLaunch = 4,
  Clusters = 8,
  Tma = 16,
  Wgmma = 32,
};

struct NvidiaModel {
  int capability;
  const char* processor;
  const char* ptxVersion;  ///< If the processor's earliest will not do
  int sharedKibibytes;     ///< The most that one block may ask for
  int smCount;             ///< Of a typical card
  MmaUnit mmaUnit;
  int features;
};

// Blackwell has clusters and TMA too, and the lowering can feed its mma.sync with them. They are
// left out of its rows until that code has run on one.
constexpr NvidiaModel nvidiaModels[] = {
    {70, "sm_70", "", 96, 80, MmaUnit::None, 0},
    {75, "sm_75", "+ptx70", 64, 40, MmaUnit::Turing, Tanh},  // 7.0 for tanh.approx and ldmatrix
    {80, "sm_80", "", 163, 108, MmaUnit::Ampere, Tanh | AsyncCopy},
    {86, "sm_86", "", 99, 84, MmaUnit::Ampere, Tanh | AsyncCopy},
    {87, "sm_87", "", 163, 16, MmaUnit::Ampere, Tanh | AsyncCopy},
    {89, "sm_89", "", 99, 128, MmaUnit::Ampere, Tanh | AsyncCopy},
    {90, "sm_90a", "+ptx81", 227, 132, MmaUnit::Hopper,  // 8.1 for st.async
     Tanh | AsyncCopy | DependentLaunch | Clusters | Tma | Wgmma},
    {100, "sm_100", "", 227, 148, MmaUnit::Ampere, Tanh | AsyncCopy | DependentLaunch},
    {120, "sm_120", "", 99, 170, MmaUnit::Ampere, Tanh | AsyncCopy | DependentLaunch},
};

/// PTX for an earlier model runs on a later one, unless its processor's name ends in "a".
bool runsOnLaterModels(std::string_view processor) { return !processor.ends_with('a'); }

/// Whether that row's code runs on a GPU of `capability`.
bool runsOn(const NvidiaModel& model, int capability) {
  return model.capability == capability ||
         (model.capability < capability && runsOnLaterModels(model.processor));
}

struct AmdModel {
  std::string_view processor;
  MmaUnit mmaUnit;
  int sharedKibibytes;
  /// Of a typical card. On RDNA, HIP counts pairs of compute units, which a block may span.
  int smCount;
};

constexpr AmdModel amdModels[] = {
    {"gfx90a", MmaUnit::Cdna, 64, 104},  {"gfx942", MmaUnit::Cdna, 64, 304},
    {"gfx950", MmaUnit::Cdna, 160, 256}, {"gfx1100", MmaUnit::Rdna3, 64, 48},
    {"gfx1101", MmaUnit::Rdna3, 64, 30}, {"gfx1102", MmaUnit::Rdna3, 64, 16},
    {"gfx1103", MmaUnit::Rdna3, 64, 6},  {"gfx1150", MmaUnit::Rdna3, 64, 8},
    {"gfx1151", MmaUnit::Rdna3, 64, 20}, {"gfx1200", MmaUnit::Rdna4, 64, 16},
    {"gfx1201", MmaUnit::Rdna4, 64, 32}};

Target cpuTarget(Architecture architecture, std::string processor, std::string features,
                 int threads) {
  Target target{.architecture = architecture,
                .processor = std::move(processor),
                .features = std::move(features),
                .processors = std::max(threads, 1)};
  const auto has = [&](std::string_view feature) { return hasFeature(target, feature); };
  const auto unit = [](bool tiles, bool vector) {
    return tiles ? DotUnit::Tiles : vector ? DotUnit::Vector : DotUnit::None;
  };
  const bool arm = architecture == Architecture::Arm;
  const bool avx512 = has("avx512f") && has("avx512vl");
  target.vectorBytes = avx512 ? 64 : has("avx") ? 32 : 16;
  target.vectorRegisters = avx512 || arm ? 32 : 16;
  target.level1Bytes = (arm ? 64 : 32) * kibibyte;
  target.level2Bytes = (avx512 ? 1024 : arm ? 512 : 256) * kibibyte;
  target.byteDots = unit(has("amx-int8"), has("avx512vnni") || has("avxvnni") || has("dotprod"));
  target.bfloatDots = unit(has("amx-bf16"), has("avx512bf16") || has("bf16"));
  return target;
}

std::vector<std::pair<std::string, Target>> namedTargets() {
  using enum Architecture;
  const std::string level3 =
      "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt,+movbe";
  const std::string level4 = level3 + ",+avx512f,+avx512cd,+avx512vl,+avx512bw,+avx512dq";
  Target sapphire = cpuTarget(X86, "sapphirerapids",
                              level4 +
                                  ",+avx512vbmi,+avx512vbmi2,+avx512vnni,+avx512bf16,+avx512fp16,"
                                  "+avxvnni,+gfni,+amx-tile,+amx-int8,+amx-bf16",
                              16);
  sapphire.level1Bytes = 48 * kibibyte;
  sapphire.level2Bytes = 2048 * kibibyte;

  std::vector<std::pair<std::string, Target>> all;
  const auto add = [&](const Target& target) { all.emplace_back(target.processor, target); };
  add(cpuTarget(X86, "x86-64", "+sse2", 4));
  add(cpuTarget(X86, "x86-64-v3", level3, 8));
  add(cpuTarget(X86, "x86-64-v4", level4, 16));
  add(sapphire);
  all.emplace_back("aarch64", cpuTarget(Arm, "generic", "+neon", 4));
  for (const NvidiaModel& model : nvidiaModels) {
    add(nvidiaTarget(model.capability, model.smCount));
  }
  for (const AmdModel& model : amdModels) add(amdTarget(model.processor, model.smCount));
  add(spirvTarget(32));
  return all;
}

}  // namespace

Target hostTarget(int threads) {
#ifdef __aarch64__
  constexpr Architecture architecture = Architecture::Arm;
#else
  constexpr Architecture architecture = Architecture::X86;
#endif
  Target target = cpuTarget(architecture, "native", hostFeatures(), threads);
  // Some virtual machines do not describe their caches.
  target.level1Bytes = std::max(target.level1Bytes, sysconf(_SC_LEVEL1_DCACHE_SIZE));
  target.level2Bytes = std::max(256 * kibibyte, sysconf(_SC_LEVEL2_CACHE_SIZE));
  return target;
}

Target nvidiaTarget(int capability, int smCount, int64_t sharedBytes) {
  const NvidiaModel* model = nullptr;
  for (const NvidiaModel& known : nvidiaModels) {
    if (runsOn(known, capability)) model = &known;
  }
  if (!model) {
    ops::unsupported("NVIDIA compute capability {}.{} is too old; 7.0 is the earliest supported",
                     capability / 10, capability % 10);
  }
  const auto has = [&](NvidiaFeature feature) { return (model->features & feature) != 0; };
  return {.architecture = Architecture::Nvidia,
          .processor = model->processor,
          .features = model->ptxVersion,
          .processors = smCount,
          .warpThreads = 32,
          .sharedBytes =
              model->capability == capability ? model->sharedKibibytes * kibibyte : sharedBytes,
          .mmaUnit = model->mmaUnit,
          .warpgroupMma = has(Wgmma),
          .tma = has(Tma),
          .largestCluster = has(Clusters) ? 8 : 1,
          .asynchronousCopies = has(AsyncCopy),
          .dependentLaunch = has(DependentLaunch),
          .approximateTanh = has(Tanh)};
}

PeakOperations NvidiaGpu::peakOperations() const {
  return {capability_ <= 80 ? 128 : 256, capability_ == 90 ? 4096 : capability_ == 80 ? 2048 : 0};
}

Target NvidiaGpu::earlierTarget(const Target& own, std::string_view name) const {
  Target target = namedTarget(name);
  const auto serves = [&](const auto& it) {
    return it.processor == name && runsOn(it, capability_);
  };
  if (std::ranges::none_of(nvidiaModels, serves))
    ops::invalidInput("this GPU is an {}, and cannot run code for {}", own.processor, name);
  target.processors = own.processors;
  target.sharedBytes = std::min(target.sharedBytes, own.sharedBytes);
  return target;
}

std::optional<int> NvidiaGpu::soleModelOf(const Target& target) const {
  return runsOnLaterModels(target.processor) ? std::nullopt : std::optional(capability_);
}

bool suitsNvidiaLinker(std::string_view code) {
  // The linker takes relocatable code, in which the assembler ignores setmaxnreg (ptxas -c, message
  // C7504) and the accumulators then spill.
  return code.find("setmaxnreg") == std::string_view::npos;
}

Target amdTarget(std::string_view processor, int smCount) {
  const auto* model = std::ranges::find(amdModels, processor, &AmdModel::processor);
  if (model == std::end(amdModels)) {
    ops::unsupported("the AMD GPU {} is not supported; those that are: {}", processor,
                     listed(amdModels, ", ", &AmdModel::processor));
  }
  return {.architecture = Architecture::Amd,
          .processor = std::string(processor),
          .processors = smCount,
          .warpThreads = model->mmaUnit == MmaUnit::Cdna ? 64 : 32,
          .sharedBytes = model->sharedKibibytes * kibibyte,
          .mmaUnit = model->mmaUnit};
}

Target spirvTarget(int computeUnits) {
  return {.architecture = Architecture::Spirv,
          .processor = "spirv",
          .processors = computeUnits,
          .warpThreads = 32,
          .largestBlock = 256,
          .sharedBytes = 32 * kibibyte,
          .shuffles = false,
          .float16 = false,
          .float64 = false};
}

Target namedTarget(std::string_view name) {
  std::string names;
  for (const auto& [known, target] : namedTargets()) {
    if (known == name) return target;
    names += (names.empty() ? "" : ", ") + known;
  }
  ops::invalidInput("unknown target \"{}\"; the targets are {}", name, names);
}

}  // namespace smalti::internal::codegen
