#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <fstream>

#include "engine/compiler/saved/save_engine.h"
#include "engine/compiler/service/graph_compiler.h"
#include "engine/compiler/service/make_loader.h"
#include "engine/compiler/tuning/output_checker.h"
#include "engine/devices/common/gpus.h"
#include "engine/devices/cpu/cpu_device.h"
#include "engine/devices/cpu/host_device.h"
#include "engine/tools/tools.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/support/graph_runner.h"
#include "tests/support/models.h"

namespace smalti::internal::engine {
namespace {

using namespace tests;

constexpr std::string_view perceptron = R"(
  (float[n,64] x, float[64,64] A, float[64,64] B, float[64,64] C) => (float[] y) {
    a = MatMul(x, A)  p = Relu(a)  b = MatMul(p, B)  q = Relu(b)  c = MatMul(q, C)  y = Relu(c)
  })";

/// The CPU has several schedules for this.
constexpr std::string_view convolutions = R"(
  (float[n,64,8,8] x, float[64,64,3,3] W) => (float[] y) {
    r = Relu(x)  c = Conv <pads = [1, 1, 1, 1]> (r, W)  y = GlobalAveragePool(c)
  })";

/// The CPU, watched.
class WatchedDevice : public HostDevice {
 public:
  std::string name() const override { return "watched"; }
  const codegen::Target& target() const override { return cpu_->target(); }
  bool usesHostMemory() const override { return !discrete; }

  std::shared_ptr<const Function> load(std::string_view code,
                                       const Linkage& linkage) const override {
    ++loads;
    return cpu_->load(code, linkage);
  }
  Memory allocate(int64_t bytes, MemoryKind kind) const override {
    const Memory memory = HostDevice::allocate(bytes, kind);
    // NaNs, so that what an earlier run left cannot stand in for a skipped kernel.
    std::fill_n(memory.get(), bytes, std::byte{0xff});
    liveBytes += bytes;
    return {memory.get(), [this, memory, bytes](std::byte*) { liveBytes -= bytes; }};
  }
  void run(std::span<const Launch> launches, Scratch& scratch) const override {
    for (const Launch& launch : launches) {
      if (!skips || !skips(launch))
        static_cast<const HostDevice&>(*cpu_).run({&launch, 1}, scratch);
    }
  }

  bool discrete = false;
  std::function<bool(const Launch&)> skips;
  mutable std::atomic<int> loads = 0;
  mutable std::atomic<int64_t> liveBytes = 0;

 private:
  std::shared_ptr<const Device> cpu_ = openCpu(3);
};

/// Runs a graph of one input and one output at `rows`, and says how it differs from the reference.
std::string errorAt(Runner& runner, const Graph& graph, int64_t rows) {
  const std::vector<Tensor> inputs = inputsFor(graph, {{"n", rows}});
  const Tensor expected = interpret(graph, inputs)[0];
  const Tensor actual(expected.type(), expected.shape());
  runner.run(std::array{viewOf(inputs[0])}, std::array{viewOf(actual)});
  return difference(actual, expected, 1e-5);
}

class Execution : public testing::Test {
 protected:
  Runner runnerFor(const Graph& graph, const Settings& settings = {}) {
    return runnerOf(graph, device_, settings);
  }

  std::shared_ptr<WatchedDevice> device_ = std::make_shared<WatchedDevice>();
  Graph graph_ = modelOf(perceptron);
};

TEST_F(Execution, EqualLayersAndNearSizesShareOneProgram) {
  Runner runner = runnerFor(graph_);
  for (int64_t rows = 33; rows <= 64; ++rows) EXPECT_EQ(errorAt(runner, graph_, rows), "");
  EXPECT_EQ(device_->loads, 1);
}

TEST_F(Execution, ASumIsSplitOnlyAtTheSizesThatNeedIt) {
  const Graph graph = modelOf("(float[2,n] x) => (float[] y) { y = Softmax(x) }");
  Runner runner = runnerFor(graph);
  const auto plannedAt = [&](int64_t length) {
    EXPECT_EQ(errorAt(runner, graph, length), "");
    return plannedFor(runner, std::array{viewOf(inputsFor(graph, {{"n", length}})[0])});
  };
  const Planned brief = plannedAt(10), lengthy = plannedAt(70000);
  EXPECT_EQ(brief.plan.steps.size(), 1);
  EXPECT_GT(lengthy.plan.steps.size(), 1);
  EXPECT_EQ(plannedAt(3000).bucket->fusion, brief.bucket->fusion);
  EXPECT_EQ(plannedAt(300000).bucket->fusion, lengthy.bucket->fusion);
  EXPECT_EQ(plannedAt(10).bucket, brief.bucket);
}

TEST_F(Execution, RegimesShareTheWeightsThatEachFolds) {
  const Graph graph = modelOf(R"((float[1,n,64] x, float[64,64] W, float[64] S) => (float[] y)
      <int64[1] rows = {1}> {
    e = Exp(S)  p = MatMul(x, W)  q = Mul(p, e)  y = ReduceMax(q, rows) })");
  Runner runner = runnerFor(graph);
  const auto bucketAt = [&](int64_t rows) {
    return plannedFor(runner, std::array{viewOf(inputsFor(graph, {{"n", rows}})[0])}).bucket;
  };
  const auto few = bucketAt(100), many = bucketAt(5000);
  const auto weightsOf = [](const Bucket& bucket) {
    return std::ranges::find(bucket.kernels[0].arguments, -1, &KernelCode::Argument::value)
        ->constant;
  };
  EXPECT_NE(few->fusion, many->fusion);
  EXPECT_EQ(weightsOf(*few), weightsOf(*many));
}

TEST_F(Execution, AConvolutionMayHaveLinesOfNoPixels) {
  const Graph graph = modelOf(R"((float[1,32,8,n] x, float[2,32,3,1] W) => (float[] y)
      <int64[1] from = {5}, int64[1] to = {99999999}, int64[1] last = {3}> {
    s = Slice(x, from, to, last)  y = Conv <strides = [1, 2], auto_pad = "SAME_UPPER"> (s, W) })");
  Runner runner = runnerFor(graph);
  for (const int64_t width : {5, 16}) EXPECT_EQ(errorAt(runner, graph, width), "");
}

TEST_F(Execution, AFaultNamesItsNodeInEveryRegime) {
  const Graph graph = modelOf(R"((float[2,n] x, int64[1] i) => (float[] y) {
    s = Softmax(x)  [picking] y = Gather<axis = 1>(s, i) })");
  Runner runner = runnerFor(graph);
  for (const int64_t length : {10, 70000, 20}) {
    const std::vector<Tensor> inputs = inputsFor(graph, {{"n", length}});
    inputs[1].as<int64_t>()[0] = length;
    const Tensor output(ElementType::Float32, {2, 1});
    EXPECT_THAT(
        [&] {
          runner.run(std::array{viewOf(inputs[0]), viewOf(inputs[1])}, std::array{viewOf(output)});
        },
        testing::ThrowsMessage<Error>(testing::ContainsRegex("out of range in .*picking")));
  }
}

TEST_F(Execution, EachWeightIsFreedWhenItsLastFormHasBeenPacked) {
  const Graph graph = modelOf(R"((float[3,64] x, float[64,64] A, float[64,64] B) => (float[] y) {
    a = MatMul(x, A)  b = MatMul(a, B)  t = Transpose(A)  y = MatMul(b, t) })");
  Graph copy = graph;
  std::atomic<int> freed = 0;
  for (Value& value : copy.values) {
    auto* constant = std::get_if<Constant>(&value.definition);
    if (constant == nullptr) continue;
    const Tensor own(value.type, constant->tensor.shape());
    std::copy_n(constant->tensor.data(), own.bytes(), own.data());
    const auto spoil = [own, &freed](std::byte* data) {
      std::fill_n(data, own.bytes(), std::byte{0xFF});
      ++freed;
    };
    constant->tensor = {own.type(), own.shape(), {own.data(), spoil}};
  }
  Runner runner = runnerOf(std::move(copy), device_);
  EXPECT_EQ(freed, 2);
  EXPECT_EQ(errorAt(runner, graph, 3), "");
}

TEST_F(Execution, OldRecordingsFollowAnArenaThatGrew) {
  for (const bool discrete : {false, true}) {
    device_->discrete = discrete;
    Runner runner = runnerFor(graph_);
    for (const int64_t rows : {2, 3000, 2, 70, 3000}) EXPECT_EQ(errorAt(runner, graph_, rows), "");
  }
}

TEST_F(Execution, LargeHostTensorsPassThroughStagingInPieces) {
  device_->discrete = true;
  Runner runner = runnerFor(graph_);
  const Tensor state = inputsFor(graph_, {{"n", 9001}})[0];
  Tensor expected = state;
  for (int run = 0; run < 5; ++run) expected = interpret(graph_, {expected})[0];
  for (int ticket = 1; ticket <= 5; ++ticket) {
    runner.submit(std::array{viewOf(state)}, std::array{viewOf(state)});
  }
  runner.wait(5);
  EXPECT_EQ(difference(state, expected, 1e-5), "");
}

TEST_F(Execution, BucketsShareWeightsAndAllMemoryIsReturned) {
  {
    const auto compiled = loadGraph(graph_, {}, makeLoader(device_, {}));
    compiled->scheduleFor({{"n", 128}});
    EXPECT_EQ(device_->liveBytes, 3 * 64 * 64 * 4);
    compiled->scheduleFor({{"n", 256}});
    EXPECT_EQ(device_->liveBytes, 3 * 64 * 64 * 4);
  }
  EXPECT_EQ(device_->liveBytes, 0);
}

TEST_F(Execution, AModelsSegmentsShareProgramsAndWeights) {
  std::string weights = "1";
  for (int i = 1; i < 128 * 128; ++i) weights += fmt::format(",{}", i % 7);
  const auto source = importers::OnnxModel::fromText(fmt::format(
      R"(<ir_version: 10, opset_import: ["" : 20]>
      model (float[32,128] x, int64 trips) => (float[32,128] y) <float[128,128] w = {{{}}}> {{
        first = MatMul(x, w)
        y = Loop(trips, "", first) <body = g (int64 i, bool go, float[] u) => (bool go, float[] v) {{
          v = MatMul(u, w) }}> }})",
      weights));
  // In binary, as the weights of real models are.
  const auto model = loadModel(importers::OnnxModel::fromFiles(source.toFiles(), ""),
                               Specialisation(), device_, Settings());
  const Tensor x(ElementType::Float32, {32, 128}), y(x.type(), x.shape());
  const auto liveAfter = [&](int trips) {
    const Datum count = scalarOf(ElementType::Int64, trips);
    Runner(model).run(std::array{viewOf(x), viewOf(count.tensor)}, std::array{viewOf(y)});
    return device_->liveBytes.load();
  };
  EXPECT_EQ(liveAfter(0), 128 * 128 * 4);
  EXPECT_EQ(liveAfter(2), 128 * 128 * 4);
  EXPECT_EQ(device_->loads, 1);
}

TEST_F(Execution, SavedWeightsReachADiscreteDeviceInPiecesOrAreMadeAgain) {
  constexpr int64_t width = 900;  // Three pieces and a bit
  std::string text = R"(<ir_version: 10, opset_import: ["" : 20]>
      model (float[1,900] x) => (float[1,900] y) <float[900,900] w = {0)";
  for (int i = 1; i < width * width; ++i) text += fmt::format(",{}", i % 11);
  const Source original{
      importers::OnnxModel::fromText(text + "}> { y = MatMul(x, w) }"), {}, {}, device_};
  const std::string path = testing::TempDir() + "pieces-" + std::to_string(getpid()) + ".smalti";
  const auto load = [](const Source& it) {
    return loadModel(it.model, it.limits, it.device, it.settings);
  };
  saveEngine(original, {"native"}, true, path, load);
  device_->discrete = true;
  const Graph graph = original.model.toGraph();
  for (const bool isDamaged : {false, true}) {
    // The packed weights follow the model's own.
    if (isDamaged) std::fstream(path).seekp(width * width * 6) << "damage";
    const Source source = openSource(path, {{}, {.mayCompile = [] { return false; }}, device_});
    Runner runner(load(source));
    EXPECT_EQ(errorAt(runner, graph, 1), "");
    EXPECT_EQ(obstacleTo([&] { finishReading(source); }).empty(), !isDamaged);
  }
  std::filesystem::remove(path);
}

TEST_F(Execution, AFaultNamesItsNodeAndLeavesTheExecutorUsable) {
  const Graph graph =
      modelOf("(int64[n] i, float[8,4] Table) => (float[] y) { y = Gather(Table, i) }");
  Runner runner = runnerFor(graph);
  Tensor indices(ElementType::Int64, {3});
  indices.set(1, 8);
  const Tensor rows(ElementType::Float32, {3, 4});
  try {
    runner.run(std::array{viewOf(indices)}, std::array{viewOf(rows)});
    FAIL();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::InvalidInput);
    EXPECT_NE(std::string(error.what()).find("out of range in Gather"), std::string::npos);
  }
  EXPECT_EQ(errorAt(runner, graph, 3), "");
}

TEST_F(Execution, TheTunerRefusesWrongCandidatesAndRemembersItsChoice) {
  // Every program but the first that runs does nothing, which is fast and wrong.
  const Graph graph = modelOf(convolutions);
  std::string honest;
  device_->skips = [&](const Launch& launch) {
    const std::string program = launch.label.substr(0, launch.label.find(' '));
    if (launch.label.find("for Conv") == std::string::npos) return false;
    if (honest.empty()) honest = program;
    return program != honest;
  };
  std::string log;
  Runner tuned =
      runnerFor(graph, {.tune = true, .tuneLog = [&](const auto& line) { log += line; }});
  EXPECT_EQ(errorAt(tuned, graph, 1), "");
  EXPECT_NE(log.find("MISMATCH"), std::string::npos) << log;
  EXPECT_NE(log.find("chose 0"), std::string::npos) << log;

  const int loadsToTune = device_->loads.exchange(0);
  const int64_t bytesTuned = device_->liveBytes;
  Runner plain = runnerFor(graph);
  EXPECT_EQ(errorAt(plain, graph, 1), "");
  EXPECT_EQ(device_->liveBytes, 2 * bytesTuned) << "the losers' weights should be gone";
  const int loadsToRun = device_->loads.exchange(0);
  EXPECT_GT(loadsToTune, loadsToRun);

  Runner again = runnerFor(graph, {.tune = true});
  EXPECT_EQ(errorAt(again, graph, 1), "");
  EXPECT_EQ(device_->loads, loadsToRun);
}

TEST_F(Execution, TuningKeepsTheAnswer) {
  const Graph graph = modelOf(convolutions);
  const auto alarm = [](const std::string& message) { ADD_FAILURE() << message; };
  Runner runner = runnerFor(graph, {.tune = true, .tuneLog = [](const auto&) {}, .warn = alarm});
  for (const int64_t images : {4, 1, 3}) EXPECT_EQ(errorAt(runner, graph, images), "");
}

TEST_F(Execution, BisectionNamesTheNodeThatGoesWrong) {
  const Graph graph = modelOf(R"((float[4,64] x, float[64,64] A, float[64,8] B) => (float[] y) {
    a = MatMul(x, A)  p = Tanh(a)  y = MatMul(p, B) })");
  EXPECT_TRUE(findDivergence(graph, device_, inputsFor(graph), {}, 1e-4).origins.empty());
  device_->skips = [](const Launch& launch) {
    return launch.label.find("Tanh") != std::string::npos;
  };
  const Divergence found = findDivergence(graph, device_, inputsFor(graph), {}, 1e-4);
  ASSERT_EQ(found.origins.size(), 1);
  EXPECT_TRUE(found.origins[0].starts_with("Tanh"));
}

TEST(FindMismatch, SeesOneWrongElementAmongManyButNotRounding) {
  Tensor expected(ElementType::Float16, {100000}), actual(ElementType::Float16, {100000});
  for (int i = 0; i < 100000; ++i) {
    expected.set(i, 1 + i % 7);
    actual.set(i, (1 + i % 7) * 1.002);
  }
  EXPECT_EQ(findMismatch(actual, expected, ElementType::Float16), "");
  actual.set(70000, 1.5);
  EXPECT_EQ(findMismatch(actual, expected, ElementType::Float16),
            "element 70000 of 100000 is 1.5, not 1");
}

TEST(FindMismatch, LetsAQuantisedByteMoveOneStep) {
  const auto agree = [](int got, int wanted, Quantised quantised) {
    Tensor actual(ElementType::UInt8, {1}), expected(ElementType::UInt8, {1});
    actual.set(0, got);
    expected.set(0, wanted);
    return findMismatch(actual, expected, ElementType::UInt8, quantised).empty();
  };
  EXPECT_FALSE(agree(201, 200, Quantised::No));
  EXPECT_TRUE(agree(201, 200, Quantised::ToIntegers));
  EXPECT_FALSE(agree(202, 200, Quantised::ToIntegers));
  EXPECT_TRUE(agree(0x39, 0x38, Quantised::ToFloat8));
  EXPECT_FALSE(agree(0x3a, 0x38, Quantised::ToFloat8));
  EXPECT_TRUE(agree(0x80, 0x01, Quantised::ToFloat8));   // -0 and the least above it
  EXPECT_FALSE(agree(0xff, 0xfe, Quantised::ToFloat8));  // NaN, as if nothing were stored
}

}  // namespace
}  // namespace smalti::internal::engine
