#include "engine/compiler/saved/save_engine.h"
#include "engine/compiler/service/model_compiler.h"
#include "engine/tools/tools.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "engine/devices/cpu/cpu_device.h"
#include "engine/devices/open_device.h"
#include "ops/support/error.h"
#include "tests/support/forwarding_device.h"

namespace smalti::internal::engine {
namespace {

/// As much of an H100 as the choice looks at.
class FastGpu : public tests::ForwardingDevice {
 public:
  FastGpu() : ForwardingDevice(openCpu(1)) {}
  std::string name() const override { return "cuda:0"; }
  const codegen::Target& target() const override { return target_; }
  Ceilings ceilings() const override { return {3.3e12, 66e12, 990e12}; }
  bool reachesHostMemory() const override { return integrated; }

  bool integrated = false;

 private:
  codegen::Target target_ = codegen::namedTarget("sm_90a");
};

Source sourceOf(const std::string& graph, importers::Specialisation limits = {}) {
  const std::string heading = R"(<ir_version: 10, opset_import: ["" : 20]> model )";
  return {importers::OnnxModel::fromText(heading + graph),
          std::move(limits),
          {},
          std::make_shared<FastGpu>()};
}

DeviceChoice choose(const Source& source, int threads = 16) {
  codegen::Target cpu = codegen::namedTarget("x86-64-v4");
  cpu.processors = threads;
  return chooseDevice(source, cpu, *source.device);
}

const std::string layer =
    "(float[n,64] x, float[64,64] w) => (float[] y) { a = MatMul(x, w)  y = Relu(a) }";
const std::string squares = "(float[n,n] x) => (float[] y) { a = MatMul(x, x)  y = MatMul(a, a) }";

importers::Specialisation upTo(int64_t size) { return {{{"x", {{1, size}, {1, size}}}}}; }

TEST(ChooseDevice, KeepsASmallPerceptronOnTheCpuAndSaysWhy) {
  Source source = sourceOf(layer);
  const std::string reason = settleDevice(source, 2);
  EXPECT_EQ(source.device->name(), "cpu");
  EXPECT_NE(reason.find("us on the CPU"), std::string::npos) << reason;
  EXPECT_NE(reason.find("us on cuda:0"), std::string::npos) << reason;
}

TEST(ChooseDevice, SaysWhenThereIsNoGpu) {
  if (std::ranges::any_of(listGpus(true), [](const auto& it) { return !it.second.isCpu; }))
    GTEST_SKIP() << "this machine has one";
  Source source = sourceOf(layer);
  source.device = openCpu(2);
  EXPECT_EQ(settleDevice(source, 2), "no GPU was found");
}

TEST(ChooseDevice, TakesTheCpuForFloat64ThatTheGpuLacks) {
  const auto lacksFloat64 = [](const std::string& graph) {
    Source source = sourceOf(graph);
    source.device = absentDevice(codegen::namedTarget("spirv"));
    const DeviceChoice choice = choose(source);
    return choice.takesCpu && choice.reason.find("float64") != std::string::npos;
  };
  EXPECT_TRUE(lacksFloat64("(double[9] x) => (double[] y) { y = Neg(x) }"));
  EXPECT_TRUE(lacksFloat64("(double[9,2] x) => (double[] y) { y = Transpose(x) }"));
  EXPECT_TRUE(lacksFloat64("(int32[9] x, float[9] e) => (int32[] y) { y = Pow(x, e) }"));
  EXPECT_TRUE(lacksFloat64("(double[n] x) => (int64[] y) { y = NonZero(x) }"));
  EXPECT_FALSE(lacksFloat64(layer));
}

TEST(ChooseDevice, FindsTheSavedCodeOfTheCpuThatItTakesOnAnyNumberOfThreads) {
  const std::string path = testing::TempDir() + "chosen.smalti";
  Source original = sourceOf(squares, upTo(2));
  original.device = openCpu(2);
  saveEngine(original, {"native"}, true, path,
             [](const Source& it) { loadModel(it.model, it.limits, it.device, it.settings); });

  for (const int threads : {2, 1}) {
    const Settings settings{.warn = [](const std::string& text) { ADD_FAILURE() << text; }};
    Source source = openSource(path, {{}, settings, std::make_shared<FastGpu>()});
    settleDevice(source, threads);
    warnOfMissingCode(source);
    EXPECT_NE(source.settings.archive, nullptr);
    EXPECT_EQ(source.device->name(), "cpu");
    EXPECT_EQ(source.device->target().processors, 2);
  }
  std::filesystem::remove(path);
}

TEST(ChooseDevice, WeighsAModelAtItsLimitsAndOnTheThreadsGiven) {
  EXPECT_TRUE(choose(sourceOf(squares, upTo(64))).takesCpu);
  EXPECT_FALSE(choose(sourceOf(squares, upTo(2048))).takesCpu);
  EXPECT_TRUE(choose(sourceOf(squares, upTo(176)), 16).takesCpu);
  EXPECT_FALSE(choose(sourceOf(squares, upTo(176)), 1).takesCpu);
}

TEST(ChooseDevice, TellsALargeAmdCardFromAnIntegratedOne) {
  Source source = sourceOf(squares, upTo(2048));
  source.device = absentDevice(codegen::namedTarget("gfx942"));
  EXPECT_FALSE(choose(source).takesCpu);
  source.device = absentDevice(codegen::namedTarget("gfx1103"));
  EXPECT_TRUE(choose(source).takesCpu);
}

TEST(ChooseDevice, CountsTransfers) {
  Source source = sourceOf("(float[4096,4096] x) => (float[] y) { y = Relu(x) }");
  EXPECT_TRUE(choose(source).takesCpu);
  const auto sharing = std::make_shared<FastGpu>();
  sharing->integrated = true;
  source.device = sharing;
  EXPECT_FALSE(choose(source).takesCpu);
}

TEST(ChooseDevice, TakesTheGpuForItsPrecisions) {
  Source source = sourceOf(layer);
  source.settings.precision = ops::ElementType::Float16;
  EXPECT_FALSE(choose(source).takesCpu);
}

TEST(ChooseDevice, KeepsASmallModelThatTheHostSteersOnTheCpu) {
  const DeviceChoice choice = choose(sourceOf(R"(
    (float[n] x) => (int64[] y) { y = NonZero(x) })"));
  EXPECT_TRUE(choice.takesCpu);
  EXPECT_NE(choice.reason.find("depends on its data"), std::string::npos) << choice.reason;
}

}  // namespace
}  // namespace smalti::internal::engine
