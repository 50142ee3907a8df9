// What only a real GPU can show of the executor. Without one, the CPU takes its place.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "engine/devices/open_device.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/support/graph_runner.h"
#include "tests/support/models.h"

namespace smalti::internal::engine {
namespace {

using namespace tests;

std::array<TensorView, 1> viewsOf(const Tensor& tensor, bool pinned = false) {
  return {{{tensor.type(), tensor.shape(), tensor.data(), false, pinned}}};
}

TEST(Submitting, RunsKeepTheirOwnDataAndFaults) {
  const auto device = openDevice("auto", 2);
  const Graph graph = modelOf(
      "(int64[n] i, float[8,16] Table) => (float[] y) { g = Gather(Table, i)  y = Softmax(g) }");
  Runner runner = runnerOf(graph, device);
  constexpr int requests = 12, bad = 5;
  const auto isPinned = [](int request) { return request % 3 == 1; };
  std::vector<Tensor> inputs, outputs;
  for (int request = 0; request < requests; ++request) {
    const int64_t rows = 140000 + request % 2;
    const auto allocate = [&](ElementType type, const std::vector<int64_t>& shape) {
      const Tensor pageable(type, shape);
      return isPinned(request)
                 ? Tensor(type, shape, device->allocate(pageable.bytes(), MemoryKind::Pinned))
                 : pageable;
    };
    Tensor& indices = inputs.emplace_back(allocate(ElementType::Int64, {rows}));
    for (int64_t row = 0; row < rows; ++row) indices.as<int64_t>()[row] = (row / (request + 1)) % 8;
    outputs.push_back(allocate(ElementType::Float32, {rows, 16}));
  }
  inputs[bad].set(7, 8);
  for (int i = 0; i < requests; ++i) {
    runner.submit(viewsOf(inputs[i], isPinned(i)), viewsOf(outputs[i], isPinned(i)));
  }
  for (int i = 0; i < requests; ++i) {
    if (i == bad) {
      EXPECT_THROW(runner.wait(i + 1), Error);
      continue;
    }
    runner.wait(i + 1);
    EXPECT_EQ(difference(outputs[i], interpret(graph, {inputs[i]})[0], 1e-5), "") << i;
  }
}

TEST(Submitting, ARunMayReadAnEarlierOnesOutput) {
  const Graph graph = modelOf("(int32[500000] x) => (int32[500000] y) { y = Add(x, x) }");
  Runner runner = runnerOf(graph, openDevice("auto", 2));
  const Tensor state(ElementType::Int32, {500000});
  std::ranges::fill(state.as<int32_t>(), 1);
  for (int ticket = 1; ticket <= 10; ++ticket) runner.submit(viewsOf(state), viewsOf(state));
  runner.finish();
  EXPECT_EQ(std::ranges::count(state.as<int32_t>(), 1024), 500000);
}

// Other processes move the driver's count, so run this alone on its GPU.
TEST(GpuMemory, IsWeightsAndArenaAndIsReturned) {
  const auto device = openDevice("auto", 2);
  if (!device->bytesInUse()) GTEST_SKIP() << "there is no GPU";
  const Graph graph = modelOf(
      R"((float[4096,64] x, float[64,4096] A, float[4096,4096] B, float[4096,64] C) => (float[] y) {
    a = MatMul(x, A)  p = Relu(a)  b = MatMul(p, B)  q = Relu(b)  y = MatMul(q, C) })");
  const Tensor input = inputsFor(graph)[0], output(ElementType::Float32, {4096, 64});
  std::vector<int64_t> left;
  for (int round = 0; round < 3; ++round) {
    const int64_t before = *device->bytesInUse();
    {
      Runner runner = runnerOf(graph, device, Settings{.precision = ElementType::Float16});
      runner.run(viewsOf(input), viewsOf(output));
      const Planned planned = plannedFor(runner, viewsOf(input));
      const int64_t needed = weightBytesOf(*planned.bucket) + planned.plan.arenaBytes;
      EXPECT_GE(*device->bytesInUse() - before, needed - (4 << 20));
      EXPECT_LE(*device->bytesInUse() - before, needed + (64 << 20));
    }
    left.push_back(*device->bytesInUse() - before);
  }
  EXPECT_LE(left[0], 16 << 20) << "the driver keeps a few pools from its first use";
  EXPECT_LE(left[1] + left[2], 0);
}

}  // namespace
}  // namespace smalti::internal::engine
