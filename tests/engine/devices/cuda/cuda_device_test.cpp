// What the CUDA device asks of the driver. Whether kernels compute the right values is for
// tests/codegen/kernels.

#include "engine/devices/common/gpus.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "codegen/backends/compile.h"
#include "codegen/tile/builder.h"
#include "engine/compiler/saved/save_engine.h"
#include "engine/devices/cuda/launching.h"
#include "engine/tools/tools.h"
#include "fake_driver.h"
#include "ops/support/error.h"
#include "tests/support/graph_runner.h"
#include "tests/support/models.h"

namespace smalti::internal::engine {
namespace {

using namespace tests;
using Numbers = std::vector<int64_t>;

constexpr std::string_view twoBranches = R"(
  (float16[64,256] x, float16[256,256] A, float16[256,256] B, float16[256,256] C, float16[256,256] D,
   float16[256,256] E) => (float16[] y) {
    a = MatMul(x, A)  p = Relu(a)  b = MatMul(p, B)
    s = Softmax(x)  c = MatMul(s, C)  q = Relu(c)  d = MatMul(q, D)
    t = Transpose(d)  u = MatMul(t, b)  y = MatMul(u, E)
  })";

class Cuda : public testing::Test {
 protected:
  void SetUp() override {
    setenv("SMALTI_CACHE_DIR", "/dev/null", 1);  // The fake's cubins must not reach a real driver
    driver_ = {};
  }
  void TearDown() override {
    EXPECT_EQ(driver_.liveHandles, 0);
    EXPECT_EQ(driver_.threatsToCaptures, 0);
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    cuThreadExchangeStreamCaptureMode(&mode);
    EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL) << "the caller's mode is not its own again";
  }

  FakeDriver& driver_ = fakeDriver();
};

TEST_F(Cuda, OneGraphHoldsThePlansEdgesAndTakesNewAddresses) {
  const auto device = openCuda(0);
  Runner runner = runnerOf(modelOf(twoBranches), device);
  const Numbers inputShape{64, 256}, outputShape{256, 256};
  const Memory first = device->allocate(64 * 256 * 2, MemoryKind::Device);
  const Memory second = device->allocate(64 * 256 * 2, MemoryKind::Device);
  const Memory result = device->allocate(256 * 256 * 2, MemoryKind::Device);
  const auto inputAt = [&](const Memory& memory) {
    return std::array{TensorView{ElementType::Float16, inputShape, memory.get(), true}};
  };
  const std::array outputs{TensorView{ElementType::Float16, outputShape, result.get(), true}};
  const auto usesOf = [&](const Memory& memory) {
    int64_t uses = 0;
    for (const KernelNode& kernel : driver_.graph) {
      uses += std::ranges::count(kernel.words, reinterpret_cast<uint64_t>(memory.get()));
    }
    return uses;
  };

  runner.run(inputAt(first), outputs);
  const Planned planned = plannedFor(runner, inputAt(first));
  const Plan& plan = planned.plan;
  EXPECT_GT(plan.streams, 1) << toString(plan);
  ASSERT_EQ(driver_.graph.size(), plan.steps.size());
  std::map<int, int> lastOnStream;
  for (int i = 0; i < std::ssize(plan.steps); ++i) {
    const Step& step = plan.steps[i];
    std::set<int> follows(step.after.begin(), step.after.end());
    if (lastOnStream.contains(step.stream)) follows.insert(lastOnStream[step.stream]);
    lastOnStream[step.stream] = i;
    EXPECT_EQ(driver_.graph[i].follows, follows);
    EXPECT_EQ(driver_.graph[i].overlaps, step.after.empty() ? follows : std::set<int>());
    EXPECT_EQ(driver_.graph[i].cluster, planned.bucket->kernels[step.kernel].geometry.cluster);
  }
  const int64_t uses = usesOf(first);
  EXPECT_GE(uses, 3) << "two kernels' pointers, and a tensor map";

  runner.enqueue(inputAt(second), outputs, nullptr);
  runner.finish();
  EXPECT_EQ(usesOf(first), 0);
  EXPECT_EQ(usesOf(second), uses);
  EXPECT_EQ(driver_.graphs, 1);
  EXPECT_EQ(driver_.replays, 2);
  EXPECT_EQ(driver_.deviceWaits, 0) << "a run waits for other libraries' work";
  device->finish();
  EXPECT_EQ(driver_.deviceWaits, 1);
}

TEST_F(Cuda, ASavedEngineFillsACardOfAnotherSize) {
  const std::string path = testing::TempDir() + "resized-" + std::to_string(getpid()) + ".smalti";
  const Source original{importers::OnnxModel::fromText(R"(<ir_version: 10, opset_import: ["" : 20]>
      model (float16[4096,4096] x) => (float16[] y) { y = MatMul(x, x) })"),
                        {}};
  const auto load = [](const Source& it) {
    return loadModel(it.model, it.limits, it.device, it.settings);
  };
  for (const char* target : {"sm_90a:114", "sm_90a:144"}) {
    const std::string programs = getenv("PATH");
    setenv("PATH", "/no/such/folder", 1);  // The fake reads PTX, which ptxas would assemble
    saveEngine(original, {target}, true, path, load);
    setenv("PATH", programs.c_str(), 1);
    const Source source = openSource(path, {{}, {.mayCompile = [] { return false; }}, openCuda(0)});
    const auto schedule = load(source)->general()->graph->scheduleFor({});
    EXPECT_EQ(schedule->plan.steps.at(0).blocks, 132) << target;
  }
  std::filesystem::remove(path);
}

TEST_F(Cuda, AGraphKeepsClustersAndHasOnlyPlainEdgesForAnEarlierCard) {
  const auto device = openCuda(0, "sm_80");
  const codegen::Program program = codegen::Builder({}, "kernel").finish({});
  const auto function = device->load(
      device->compile(program, [&] { return codegen::compile(program, device->target()); }).bytes,
      linkageOf(program, device->target()));
  std::vector launches(3, Launch{function, "kernel", 8, 32, 1, 0, {0}});
  launches[1].cluster = 4;
  const auto queue = device->createQueue();
  queue->record(launches, false);
  queue->record(launches, true)->replay();
  for (const int i : {0, 1, 2}) {
    EXPECT_EQ(driver_.graph.at(i).cluster, launches[i].cluster);
    EXPECT_EQ(driver_.launched.at(i).cluster, launches[i].cluster);
    EXPECT_EQ(driver_.graph[i].follows, i == 0 ? std::set<int>() : std::set{i - 1});
    EXPECT_TRUE(driver_.graph[i].overlaps.empty());
  }
}

TEST_F(Cuda, OnlyAnIntegratedGpuTakesHostTensorsInPlace) {
  const Numbers shape{64};
  for (const int kind : {0, 1, 2, 3}) {
    driver_.integrated = kind / 2 == 1;
    driver_.readsPageable = kind % 2 == 1;
    const auto device = openCuda(0);
    Runner runner = runnerOf(modelOf("(float[64] x) => (float[] y) { y = Neg(x) }"), device);
    const Tensor x(ElementType::Float32, shape);
    const Memory y = device->allocate(x.bytes(), MemoryKind::Pinned);
    runner.run(std::array{TensorView{x.type(), shape, x.data()}},
               std::array{TensorView{x.type(), shape, y.get(), false, true}});
    const std::vector<uint64_t>& words = driver_.graph.at(0).words;
    EXPECT_EQ(words[0] == reinterpret_cast<uint64_t>(x.data()), kind == 3) << kind;
    EXPECT_EQ(words[1] == reinterpret_cast<uint64_t>(y.get()), driver_.integrated) << kind;
  }
}

TEST_F(Cuda, StepByStepNamesTheKernelThatFails) {
  const Graph graph = modelOf("(float[4,64] x) => (float[] y) { y = Softmax(x) }");
  driver_.kernelsFail = true;
  try {
    runGraph(graph, openCuda(0), inputsFor(graph), {.stepByStep = true});
    FAIL();
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("for Softmax"), std::string::npos) << error.what();
  }
}

TEST_F(Cuda, OnlyAStickyErrorIsAFailureOfTheDevice) {
  const auto device = openCuda(0);
  driver_.memoryIsFull = true;
  EXPECT_THROW(device->allocate(1, MemoryKind::Device), Error);
  EXPECT_EQ(device->failure(), "");
  driver_.contextIsDead = true;
  EXPECT_EQ(device->failure(), "cuStreamQuery: CUDA error 700");
}

TEST_F(Cuda, ACardRunsAnEarlierCardsCodeAndNoOther) {
  const codegen::Target earlier = openCuda(0, "sm_80")->target();
  EXPECT_EQ(earlier.processor, "sm_80");
  EXPECT_EQ(earlier.processors, 132);
  EXPECT_FALSE(earlier.dependentLaunch);
  EXPECT_EQ(openCuda(0, "sm_90a")->target().processor, "sm_90a");
  for (const char* name : {"sm_100", "gfx942", "x86-64", "sm_8"}) {
    EXPECT_THROW(openCuda(0, name), Error) << name;
  }
}

TEST_F(Cuda, KernelsThatMoveRegistersAvoidTheLinker) {
  const cuda::Context context = cuda::retainPrimaryContext(0);
  const cuda::Current current(context);
  EXPECT_EQ(cuda::assemble("setmaxnreg.inc", 90).bytes, "setmaxnreg.inc");
  EXPECT_EQ(driver_.linked, 0);
  EXPECT_EQ(cuda::assemble("ret", 90).warning, "");
  EXPECT_EQ(driver_.linked, 1);
}

TEST_F(Cuda, CodeThatTheLinkerMadeSlowIsCompiledWhole) {
  const cuda::Context context = cuda::retainPrimaryContext(0);
  const cuda::Current current(context);
  EXPECT_NE(cuda::assemble("div", 90).bytes, "div");
  driver_.linkersLog = "Potential Performance Loss: Extern calls";
  const CompiledCode code = cuda::assemble("div", 90);
  EXPECT_EQ(code.bytes, "div");
  EXPECT_EQ(code.warning, "");
}

TEST_F(Cuda, TensorMapsGoInnermostFirst) {
  const cuda::Context context = cuda::retainPrimaryContext(0);
  const cuda::Current current(context);
  CUtensorMap descriptor;
  const auto hasLargeTensorBit = [&] { return (descriptor.opaque[1] >> 21 & 1) == 1; };

  cuda::encodeTensorMap(
      descriptor, {ElementType::Float16, 0, 0, {1, 5000, 40}, {3, 48, 1}, 64, {1, 128, 32}}, 256);
  EXPECT_EQ(driver_.lastMap.extents, (Numbers{40, 5000, 1}));
  EXPECT_EQ(driver_.lastMap.strides, (Numbers{96, 16}));
  EXPECT_EQ(driver_.lastMap.box, (Numbers{32, 128, 1}));
  EXPECT_EQ(driver_.lastMap.swizzle, CU_TENSOR_MAP_SWIZZLE_64B);
  EXPECT_TRUE(hasLargeTensorBit());

  cuda::encodeTensorMap(descriptor,
                        {ElementType::Float16,
                         0,
                         0,
                         {2, 7, 9, 64},
                         {4032, 576, 64, 1},
                         128,
                         {128, 64},
                         {-1, -2},
                         {-3, -4},
                         {2, 3}},
                        256);
  EXPECT_EQ(driver_.lastMap.extents, (Numbers{64, 9, 7, 2}));
  EXPECT_EQ(driver_.lastMap.strides, (Numbers{128, 1152, 8064}));
  EXPECT_EQ(driver_.lastMap.box, (Numbers{64, 128}));
  EXPECT_EQ(driver_.lastMap.steps, (Numbers{1, 3, 2, 1}));
  EXPECT_EQ(driver_.lastMap.lowerCorner, (Numbers{-2, -1}));
  EXPECT_EQ(driver_.lastMap.upperCorner, (Numbers{-4, -3}));
  EXPECT_FALSE(hasLargeTensorBit());
}

}  // namespace
}  // namespace smalti::internal::engine
