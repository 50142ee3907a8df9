// What the HIP device asks of the runtime. Whether kernels compute the right values is for
// tests/codegen/kernels.

#include "engine/compiler/service/make_loader.h"
#include "engine/devices/common/gpus.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "engine/devices/open_device.h"
#include "engine/tools/tools.h"
#include "fake_runtime.h"
#include "ops/support/error.h"
#include "tests/support/child_process.h"
#include "tests/support/graph_runner.h"
#include "tests/support/models.h"

namespace smalti::internal::engine {
namespace {

using namespace tests;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Hip : public testing::Test {
 protected:
  void SetUp() override {
    setenv("SMALTI_CACHE_DIR", "/dev/null", 1);
    runtime_ = {};
    hipSetDevice(2);
  }
  void TearDown() override {
    int device = 0;
    hipGetDevice(&device);
    EXPECT_EQ(device, 2) << "the caller's device is not its own again";
    EXPECT_EQ(runtime_.liveHandles, 0);
    EXPECT_EQ(runtime_.threatsToCaptures, 0);
    EXPECT_EQ(runtime_.finished.size(), runtime_.kernels.size());
  }

  FakeRuntime& runtime_ = fakeRuntime();
};

TEST_F(Hip, ListsAndRefusesDevices) {
  const std::vector<FoundGpu> found = listHipDevices();
  ASSERT_EQ(found.size(), 3);
  EXPECT_EQ(found[0].description,
            fmt::format("Stand-in, gfx942, 304 SMs, 192 GiB, HIP {}.2", fakeMajorVersion()));
  EXPECT_EQ(found[1].obstacle, "");
  EXPECT_THAT(found[2].obstacle, HasSubstr("gfx803"));
  EXPECT_EQ(openDevice("hip", 1)->target().warpThreads, 64);
  EXPECT_EQ(openDevice("hip:1", 1)->target().processor, "gfx1100");
  EXPECT_THAT([] { openHip(2); }, ThrowsMessage<Error>(HasSubstr("gfx803")));
  EXPECT_THAT([] { openHip(3); }, ThrowsMessage<Error>(HasSubstr("this machine has 3")));
}

TEST_F(Hip, TransfersAreOrderedWithTheKernel) {
  constexpr int count = 300'000;  // Several pieces
  const Graph graph = modelOf("(float[n] x) => (float[] y) { y = Neg(x) }");
  const std::vector<Tensor> inputs = inputsFor(graph, {{"n", count}});
  runtime_.body = [&](const LaunchedKernel& kernel) {
    ASSERT_EQ(kernel.words.size(), 3);
    ASSERT_EQ(kernel.words[2], count);
    const auto* x = reinterpret_cast<const float*>(kernel.words[0]);
    std::transform(x, x + count, reinterpret_cast<float*>(kernel.words[1]), std::negate());
  };
  const Tensor y = runGraph(graph, openHip(1), inputs)[0];
  EXPECT_TRUE(std::ranges::equal(y.as<float>(), inputs[0].as<float>(), {}, std::negate()));
}

TEST_F(Hip, OnlyAnIntegratedGpuTakesHostTensorsInPlace) {
  const std::vector<int64_t> shape{64};
  runtime_.body = [](const LaunchedKernel& kernel) {
    *reinterpret_cast<float*>(kernel.words[1]) = 1 + *reinterpret_cast<float*>(kernel.words[0]);
  };
  for (const int kind : {0, 1, 2, 3}) {
    runtime_.integrated = kind / 2 == 1;
    runtime_.readsPageable = kind % 2 == 1;
    const auto device = openHip(1);
    Runner runner = runnerOf(modelOf("(float[64] x) => (float[] y) { y = Neg(x) }"), device);
    const Tensor x(ElementType::Float32, shape), z(ElementType::Float32, shape);
    const Memory y = device->allocate(x.bytes(), MemoryKind::Pinned);
    const auto viewOf = [&](std::byte* data, bool pinned) {
      return std::array{TensorView{x.type(), shape, data, false, pinned}};
    };
    // The second run reads the first one's output, and is not told that it is pinned.
    runner.submit(viewOf(x.data(), false), viewOf(y.get(), true));
    const std::vector<uint64_t> words = runtime_.kernels.back().words;
    runner.submit(viewOf(y.get(), false), viewOf(z.data(), false));
    runner.finish();
    EXPECT_EQ(z.realAt(0), 2) << kind;
    EXPECT_EQ(words[0] == reinterpret_cast<uint64_t>(x.data()), kind == 3) << kind;
    EXPECT_EQ(words[1] == reinterpret_cast<uint64_t>(y.get()), runtime_.integrated) << kind;
  }
}

TEST_F(Hip, StreamsHoldThePlansEdgesAndTakeNewAddresses) {
  const auto device = openHip(0);
  const Graph graph = modelOf(R"(
    (float16[64,64] x, float16[64,64] A, float16[64,64] B, float16[64,64] C) => (float16[] y) {
      a = MatMul(x, A)  p = Softmax(a)  b = MatMul(p, B)  s = Softmax(x)  c = MatMul(s, C)
      q = Softmax(c)  y = MatMul(q, b)
    })");
  Runner runner = runnerOf(graph, device);
  const std::vector<int64_t> shape{64, 64};
  const auto allocate = [&] { return device->allocate(64 * 64 * 2, MemoryKind::Device); };
  const Memory first = allocate(), second = allocate(), result = allocate();
  const auto at = [&](const Memory& memory) {
    return std::array{TensorView{ElementType::Float16, shape, memory.get(), true}};
  };

  runner.run(at(first), at(result));
  const Planned planned = plannedFor(runner, at(first));
  const Plan& plan = planned.plan;
  const int steps = static_cast<int>(plan.steps.size());
  EXPECT_GT(plan.streams, 1) << toString(plan);
  ASSERT_EQ(runtime_.kernels.size(), steps);
  for (int i = 0; i < steps; ++i) {
    std::set<int> follows;
    for (int earlier = 0; earlier < i; ++earlier) {
      if (plan.steps[earlier].stream != plan.steps[i].stream &&
          std::ranges::count(plan.steps[i].after, earlier) == 0) {
        continue;
      }
      follows.insert(earlier);
      follows.merge(std::set(runtime_.kernels[earlier].follows));
    }
    EXPECT_EQ(runtime_.kernels[i].follows, follows) << i;
  }

  runner.enqueue(at(second), at(result), nullptr);
  EXPECT_EQ(runtime_.finished.size(), steps);
  runner.finish();
  ASSERT_EQ(runtime_.kernels.size(), 2 * steps);
  for (int i = 0; i < steps; ++i) {
    const LaunchedKernel& again = runtime_.kernels[steps + i];
    std::vector<uint64_t> words = runtime_.kernels[i].words;
    std::ranges::replace(words, reinterpret_cast<uint64_t>(first.get()),
                         reinterpret_cast<uint64_t>(second.get()));
    EXPECT_EQ(again.words, words);
    EXPECT_GE(again.follows.size(), steps) << "it overtakes the run before";
    EXPECT_EQ(again.stream == nullptr, plan.steps[i].stream == 0) << "the caller's stream";
  }
}

TEST_F(Hip, AKernelReportsBadDataAndStepByStepNamesOneThatFails) {
  const Graph graph = modelOf("(float[8,4] x, int64[2] at) => (float[] y) { y = Gather(x, at) }");
  runtime_.body = [](const LaunchedKernel& kernel) {
    *reinterpret_cast<codegen::Fault*>(kernel.words.back()) = codegen::Fault::IndexOutOfRange;
  };
  EXPECT_THAT([&] { runGraph(graph, openHip(0), inputsFor(graph)); },
              ThrowsMessage<Error>(HasSubstr("out of range")));
  EXPECT_EQ(openHip(0)->failure(), "") << "bad data does the device no harm";
  runtime_.body = {};
  runtime_.kernelsFail = true;
  EXPECT_THAT([&] { runGraph(graph, openHip(0), inputsFor(graph), {.stepByStep = true}); },
              ThrowsMessage<Error>(AllOf(HasSubstr("Gather"), HasSubstr("hipErrorLaunchFailure"))));
  EXPECT_THAT(openHip(0)->failure(), HasSubstr("hipErrorLaunchFailure"));
}

TEST_F(Hip, TheDeviceWaitsForOneStreamOrForAll) {
  const auto device = openHip(1);
  const Memory memory = device->allocate(3, MemoryKind::Pinned);
  std::byte* bytes = memory.get();
  bytes[0] = std::byte{7};
  const auto first = device->createQueue(), second = device->createQueue();
  first->divert(nullptr, [&] { first->copy(bytes + 1, bytes, 1); });
  second->copy(bytes + 2, bytes, 1);
  device->await(nullptr);
  EXPECT_EQ(bytes[1], bytes[0]);
  EXPECT_NE(bytes[2], bytes[0]);
  device->finish();
  EXPECT_EQ(bytes[2], bytes[0]);
}

TEST_F(Hip, AutoTakesTheCpuWhereTheLinkerFails) {
  inNewProcess([] {
    setenv("PATH", "/no/such/folder", 1);
    setenv("ROCM_PATH", "/no/such/folder", 1);
    EXPECT_THAT(obstacleToCompiling(listHipDevices().at(0).target.value()), HasSubstr("ld.lld"));
    Source source{importers::OnnxModel::fromText(R"(<ir_version: 10, opset_import: ["" : 20]>
        model (float[4096,4096] x) => (float[] y) { y = MatMul(x, x) })"),
                  {},
                  {},
                  openHip(0)};
    EXPECT_THAT(settleDevice(source, 1), AllOf(HasSubstr("hip:0 cannot"), HasSubstr("ld.lld")));
    EXPECT_EQ(source.device->name(), "cpu");
    const Graph graph = source.model.toGraph();
    EXPECT_THAT([&] { loadModel(graph, openHip(0)); }, ThrowsMessage<Error>(HasSubstr("ld.lld")));
  });
}

TEST_F(Hip, AChildRefusesItsParentsDeviceAndLeavesItsHandlesAlone) {
  auto device = openHip(0);
  inForkedChild([&] {
    EXPECT_THAT([&] { device->createQueue(); }, ThrowsMessage<Error>(HasSubstr("was forked")));
    device.reset();
    EXPECT_EQ(runtime_.liveHandles, 1);
  });
}

TEST_F(Hip, AQueueTimesItsWork) {
  const auto device = openHip(1);
  const Memory memory = device->allocate(512, MemoryKind::Device);
  const auto queue = device->createQueue();
  EXPECT_DOUBLE_EQ(queue->time([&] { queue->copy(memory.get(), memory.get() + 256, 256); }), 1e-3);
}

}  // namespace
}  // namespace smalti::internal::engine
