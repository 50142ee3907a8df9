// Every case on every machine, against the reference interpreter.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "codegen/kernel/kernel.h"
#include "codegen/templates/generate.h"
#include "engine/devices/common/gpus.h"
#include "engine/devices/cpu/cpu_device.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/codegen/emulator/emulated_device.h"
#include "tests/codegen/kernels/cases.h"
#include "tests/codegen/kernels/sampling.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using DevicePointer = std::shared_ptr<const engine::Device>;

struct Machine {
  std::string name;
  std::function<DevicePointer()> open;
  ElementType precision;
  size_t candidates;  ///< How many of each kernel's to try
  bool fewCases = false;
};

constexpr std::string_view fewCases[] = {
    "matmul_deep_split",   "matmul_odd",     "matmul_two_inputs", "conv_24_channels",
    "attention_odd_depth", "matmul_float64", "int8_zero_points",  "int8_odd"};

DevicePointer cpu() { return engine::openCpu(3); }

/// Few SMs make persistent blocks take several tasks; many make kernels split theirs.
Machine emulated(std::string name, const char* targetName, int smCount, ElementType precision,
                 size_t candidates, void (*alter)(codegen::Target&) = nullptr) {
  codegen::Target target = codegen::namedTarget(targetName);
  target.processors = smCount;
  target.tensorFloat32 = name.ends_with("tf32");
  if (alter) alter(target);
  return {std::move(name), [target] { return emulator::openEmulatedGpu(target); }, precision,
          candidates};
}

DevicePointer cuda() {
  static const DevicePointer device = engine::openCuda(0);
  return device;
}

std::vector<Machine> machines() {
  using enum ElementType;
  std::vector<Machine> all = {
      {"cpu", cpu, Float32, 2},
      emulated("sm90a_fp32", "sm_90a", 3, Float32, 2),
      emulated("sm90a_fp16", "sm_90a", 3, Float16, 3),
      emulated("sm90a_bf16", "sm_90a", 132, BFloat16, 2),
      emulated("sm80_fp16", "sm_80", 4, Float16, 1),
      emulated("gfx942_fp16", "gfx942", 4, Float16, 1),
      emulated("gfx1100_fp16", "gfx1100", 4, Float16, 1),
  };
  // Each further row of the table of matrix instructions, and each size of shared memory.
  for (Machine machine : {
           emulated("sm70_fp16", "sm_70", 80, Float16, 1),
           emulated("sm75_fp16", "sm_75", 4, Float16, 1),
           emulated("sm80_tf32", "sm_80", 4, Float32, 1),
           emulated("sm90a_tf32", "sm_90a", 3, Float32, 3),
           emulated("sm120_bf16", "sm_120", 170, BFloat16, 1),
           emulated("gfx90a_fp32", "gfx90a", 104, Float32, 1),
           emulated("gfx950_bf16", "gfx950", 256, BFloat16, 1),
           emulated("gfx1151_bf16", "gfx1151", 20, BFloat16, 1),
           emulated("gfx1201_fp16", "gfx1201", 4, Float16, 1),
           emulated("gfx1201_fp32", "gfx1201", 32, Float32, 1),
           // Capabilities in combinations that no row of the table of targets has.
           emulated("tma_warp_mma", "sm_120", 4, Float16, 2, [](auto& it) { it.tma = true; }),
           emulated("tma_alone", "sm_120", 169, Float16, 1,
                    [](auto& it) {
                      it.tma = true;
                      it.asynchronousCopies = it.dependentLaunch = false;
                    }),
           emulated("tma_clusters_warp_mma", "sm_120", 131, Float16, 1,
                    [](auto& it) {
                      it.tma = true;
                      it.largestCluster = 8;
                    }),
           emulated("wgmma_alone", "sm_90a", 130, Float16, 1,
                    [](auto& it) {
                      it.tma = it.dependentLaunch = false;
                      it.largestCluster = 1;
                    }),
       }) {
    machine.fewCases = std::getenv("SMALTI_TEST_EVERY_CASE") == nullptr;
    all.push_back(machine);
  }
  if (!engine::listCudaDevices().empty()) {
    for (const std::string target : {"sm_70", "sm_75", "sm_80"}) {
      if (!cuda()->target().warpgroupMma) break;
      all.push_back({"cuda_" + target, [target] { return engine::openCuda(0, target); }, Float16,
                     everyCandidate});
    }
    all.push_back(
        {"cuda_tf32", [] { return engine::openCuda(0, {}, true); }, Float32, everyCandidate});
    all.push_back({"cuda_fp32", cuda, ElementType::Float32, everyCandidate});
    all.push_back({"cuda_fp16", cuda, ElementType::Float16, everyCandidate});
    all.push_back({"cuda_fp16_persistent", [] { return withProcessors(cuda(), 4); },
                   ElementType::Float16, everyCandidate});
    all.push_back({"cuda_bf16", cuda, ElementType::BFloat16, everyCandidate});
  }
  return all;
}

class KernelTest : public testing::Test {
 public:
  KernelTest(Machine machine, const Case& tested) : machine_(std::move(machine)), case_(tested) {}

  void TestBody() override {
    device_ = machine_.open();
    graph_ = case_.graph();
    for (const SymbolValues& sizes : case_.sizes) {
      inputs_ = inputsFor(graph_, sizes);
      expected_ = interpret(graph_, inputs_);
      const size_t count = runCandidate(0);
      for (const size_t candidate :
           furtherCandidates(machine_.name + case_.name, count, machine_.candidates)) {
        runCandidate(candidate);
      }
    }
  }

 private:
  /// A kernel with fewer candidates starts again from its first. Gives the most that any has.
  size_t runCandidate(size_t candidate) {
    size_t most = 1;
    const auto choose = [&](const codegen::Kernel&, size_t count) {
      most = std::max(most, count);
      return candidate % count;
    };
    const CheckedRun run = runAndCompare(graph_, device_, inputs_, expected_,
                                         {.precision = machine_.precision, .choose = choose});
    const std::string title = fmt::format("candidate_{}", candidate);
    RecordProperty(title, run.programs);
    if (!run.failure.empty())
      ADD_FAILURE() << title << " (" << run.programs << "): " << run.failure;
    return most;
  }

  Machine machine_;
  const Case& case_;
  DevicePointer device_;
  Graph graph_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> expected_;
};

TEST(WideNode, KeepsItsWeightsAfterANarrowGemm) {
  const Graph graph = modelOf(R"((float[2,16,5,6] x, float[24,16,1,1] U, float[24,1,3,3] W)
      => (float[] y) <float huge = {1e6}>
      { w = Mul(W, huge) a = Conv(x, U) r = Relu(a) y = Conv<group = 24>(r, w) })");
  const std::vector<Tensor> inputs = inputsFor(graph, {});
  const engine::Settings settings{.precision = ElementType::Float16,
                                  .wide = {.whole = {R"(Conv "y")"}}};
  const DevicePointer device = emulator::openEmulatedGpu(codegen::namedTarget("sm_90a"));
  EXPECT_EQ(runAndCompare(graph, device, inputs, interpret(graph, inputs), settings).failure, "");
}

TEST(LongGemm, TakesTheLargestTilesOfMultiplyAdds) {
  const Graph graph =
      modelOf("(float[250,4092] x, float[4092,380] W) => (float[] y) { y = MatMul(x, W) }");
  const std::vector<Tensor> inputs = inputsFor(graph, {});
  const DevicePointer device = emulator::openEmulatedGpu(codegen::nvidiaTarget(80, 1));
  const CheckedRun run = runAndCompare(graph, device, inputs, interpret(graph, inputs), {});
  EXPECT_EQ(run.failure, "");
  EXPECT_NE(run.programs.find("128x128x16_w4"), std::string::npos) << run.programs;
}

TEST(LastWave, OfAConvolutionRunsAsASmallerOne) {
  const Graph graph = modelOf(R"((float16[1,27,19,512] x, float16[256,512,3,3] W) => (float16[] y) {
      t = Transpose<perm = [0,3,1,2]>(x) y = Conv<pads = [9,9,9,9], dilations = [9,9]>(t, W) })");
  const std::vector<Tensor> inputs = inputsFor(graph, {});
  const DevicePointer device = emulator::openEmulatedGpu(codegen::nvidiaTarget(90, 4));
  const CheckedRun run = runAndCompare(graph, device, inputs, interpret(graph, inputs),
                                       {.precision = ElementType::Float16});
  EXPECT_EQ(run.failure, "");
  EXPECT_NE(run.programs.find("conv_"), run.programs.rfind("conv_")) << run.programs;
}

TEST(SumOverTaps, KeepsProductsThatOverflowFloat16) {
  const Graph graph = modelOf(R"((float16[1,128,4,9] x) => (float16[] y)
      <float[1,1,2,2] p = {256,-256,-256,256}, int64[4] r = {1,128,1,1}, float four = {4}> {
      t = Tile(p, r) w = Cast<to = 10>(t) s = Sign(x) f = CastLike(four, x) a = Add(s, f)
      y = Conv(a, w) })");
  const std::vector<Tensor> inputs = inputsFor(graph, {});
  const DevicePointer device = emulator::openEmulatedGpu(codegen::namedTarget("sm_90a"));
  for (const ElementType precision : {ElementType::Float32, ElementType::Float16}) {
    const CheckedRun run =
        runAndCompare(graph, device, inputs, interpret(graph, inputs), {.precision = precision});
    EXPECT_EQ(run.failure, "");
    EXPECT_NE(run.programs.find("matmul_"), std::string::npos) << run.programs;
  }
}

TEST(ColumnSums, CoverTheImageWhenTapsAreGathered) {
  const Graph graph = modelOf(R"((float16[1,8,70,70] x, float16[64,8,3,3] W) => (float16[] y) {
      c = Conv<pads = [1,1,1,1]>(x, W) r = Relu(c) y = GlobalAveragePool(r) })");
  const std::vector<Tensor> inputs = inputsFor(graph, {});
  const DevicePointer device = emulator::openEmulatedGpu(codegen::nvidiaTarget(90, 3));
  engine::Settings settings{.precision = ElementType::Float16};
  settings.choose = [&](const codegen::Kernel& kernel, size_t count) {
    const codegen::Candidates all = codegen::candidates(kernel, device->target(), {});
    const auto gathers = [](const codegen::Candidate& it) {
      return it.work && it.work->gathers > 0;
    };
    return static_cast<size_t>(std::ranges::find_if(all, gathers) - all.begin()) % count;
  };
  const CheckedRun run = runAndCompare(graph, device, inputs, interpret(graph, inputs), settings);
  EXPECT_EQ(run.failure, "");
  EXPECT_NE(run.programs.find("conv_128x64x64_w8_s2"), std::string::npos) << run.programs;
}

TEST(ColumnSums, ComeFromEveryCandidateOfASparseGemm) {
  const Graph graph = modelOf(R"((float[1,4096,128] x) => (float[] y)
      <float[4,2] p = {0.25,0, 0.75,0, 0,1, 0,0.5}, int64[2] r = {32,16}, int64[1] rows = {1}>
      { w = Tile(p, r) m = MatMul(x, w) u = ReduceMean(m, rows) y = Sub(m, u) })");
  const std::vector<Tensor> inputs = inputsFor(graph, {}), expected = interpret(graph, inputs);
  const DevicePointer device = emulator::openEmulatedGpu(codegen::nvidiaTarget(90, 3));
  bool merged = false;
  // The sparse candidates would come last.
  const auto last = [&](const codegen::Kernel& kernel, size_t count) {
    merged |= kernel.stages.size() == 2 && kernel.stages[0].is<ops::Contract>();
    return count - 1;
  };
  const engine::Settings settings{.precision = ElementType::Float16, .choose = last};
  EXPECT_EQ(runAndCompare(graph, device, inputs, expected, settings).failure, "");
  EXPECT_TRUE(merged);
}

/// Tests are named MACHINE.CASE.
const bool registered = [] {
  for (const Machine& machine : machines()) {
    for (const Case& tested : smallCases()) {
      if (machine.fewCases && std::ranges::count(fewCases, tested.name) == 0) continue;
      testing::RegisterTest(machine.name.c_str(), tested.name.c_str(), nullptr, nullptr, __FILE__,
                            __LINE__,
                            [machine, &tested] { return new KernelTest(machine, tested); });
    }
  }
  return true;
}();

}  // namespace
}  // namespace smalti::internal::tests
