#include "engine/generation/tied_weights.h"

#include <gtest/gtest.h>

#include "engine/compiler/service/graph_compiler.h"
#include "engine/compiler/service/make_loader.h"
#include "engine/devices/cpu/cpu_device.h"
#include "ops/reference/interpreter.h"
#include "tests/engine/decoders/model_text.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using namespace engine;

/// A lookup and a matmul, which read one matrix of 4-bit codes as onnxruntime-genai spells that.
std::vector<Graph> tiedGraphs(int64_t rows) {
  ModelText text;
  const std::string codes = text.codes("uint8", {rows, 8, 16});
  const std::string scales = text.floats({rows, 8}, 0, 0.02);
  text.line(fmt::format(
      R"(shape = Constant<value_ints = [{2}, 128]>()  table = Reshape({0}, shape)
         row = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 32>(table, ids, {1})
         y = com.microsoft.MatMulNBits<K = 256, N = {2}, bits = 4, block_size = 32>(x, {0}, {1}))",
      codes, scales, rows));
  std::vector graphs(
      2, text.finish("(int64[3] ids, float[2,256] x) => (float[] row, float[] y)").toGraph());
  for (const int kept : {0, 1}) {
    graphs[kept].outputs = {graphs[kept].outputs[kept]};
    tidy(graphs[kept]);
  }
  return graphs;
}

TEST(TiedCodes, GiveTheSameResults) {
  const auto cpu = openCpu(2);
  for (const int64_t rows : {128, 100}) {
    std::vector<Graph> graphs = tiedGraphs(rows);
    std::vector<Tensor> inputs = inputsFor(graphs[0], {});
    for (int i = 0; i < 3; ++i) inputs[0].set(i, 5 + 47 * i);
    const auto expected = mapped(graphs, [&](const Graph& it) { return interpret(it, inputs); });
    shareTiedCodes(graphs[0], graphs[1], cpu->target());
    for (const int i : {0, 1})
      EXPECT_EQ(runAndCompare(graphs[i], cpu, inputs, expected[i]).failure, "");
  }
}

TEST(TiedCodes, AreInMemoryOnce) {
  constexpr int64_t rows = 8192;
  const auto loader = makeLoader(openCpu(2), {});
  std::vector<Graph> graphs = tiedGraphs(rows);
  shareTiedCodes(graphs[0], graphs[1], loader->target);
  std::vector<Memory> copies;
  for (Graph& graph : graphs) {
    const auto schedule = loadGraph(std::move(graph), {.isAlone = true}, loader)->scheduleFor({});
    for (const KernelCode& kernel : schedule->bucket->kernels) {
      for (const KernelCode::Argument& argument : kernel.arguments) {
        if (argument.constant && argument.bytes == rows * 128) copies.push_back(argument.constant);
      }
    }
  }
  ASSERT_EQ(copies.size(), 2);
  EXPECT_EQ(copies[0].get(), copies[1].get());
}

}  // namespace
}  // namespace smalti::internal::tests
