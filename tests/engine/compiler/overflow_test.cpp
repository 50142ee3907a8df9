// fp16 on an emulated Hopper, with and without the nodes that samples show to overflow.

#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>

#include "engine/compiler/fusion/lower_graph.h"
#include "engine/tensors/tensors.h"
#include "engine/tools/tools.h"
#include "importers/onnx/onnx_import.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/codegen/emulator/emulated_device.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using enum ElementType;
using Names = std::set<std::string>;

const codegen::Target& hopper() {
  static const codegen::Target target = codegen::namedTarget("sm_90a");
  return target;
}

engine::WideNodes overflowsOf(const Graph& graph, const std::vector<Tensor>& sample) {
  engine::Overflows found;
  engine::OverflowFinder(graph).observe(sample, found);
  return found.nodes;
}

double errorOf(const Graph& graph, const std::vector<Tensor>& inputs,
               const engine::WideNodes& wide) {
  const std::vector<Tensor> outputs = engine::runGraph(
      graph, emulator::openEmulatedGpu(hopper()), inputs, {.precision = Float16, .wide = wide});
  return engine::relativeError(outputs[0], interpret(graph, inputs)[0]);
}

int64_t narrowGemms(const Graph& graph, const engine::WideNodes& wide) {
  return std::ranges::count(engine::lowerGraph(graph, hopper(), Float16, wide).kernels, Float16,
                            [](const auto& it) { return it.mainStage().operandType; });
}

TEST(Overflow, AHugeResultStaysWideAndItsProductStaysFast) {
  const Graph graph = modelOf(R"((float[8,32] x, float[32,32] A, float[32,32] B, float[32] Scale)
      => (float[] y) <float gain = {50000}> {
    a = MatMul(x, A)
    loud = Mul(a, gain)
    normal = LayerNormalization(loud, Scale)
    y = MatMul(normal, B) })");
  const std::vector<Tensor> inputs = inputsFor(graph);
  const engine::WideNodes wide = overflowsOf(graph, inputs);
  EXPECT_TRUE(wide.results.contains(R"(Mul "loud")"));
  EXPECT_EQ(narrowGemms(graph, wide), 2);
  EXPECT_THAT([&] { errorOf(graph, inputs, {}); },
              testing::ThrowsMessage<Error>(testing::HasSubstr(R"(Mul "loud")")));
  EXPECT_LT(errorOf(graph, inputs, wide), toleranceOf(Float16));
}

TEST(Overflow, AProductOfAHugeOperandIsNotRounded) {
  const Graph graph =
      modelOf("(float[8,32] x, float[32,32] A) => (float[] y) { y = MatMul(x, A) }");
  const std::vector<Tensor> inputs = inputsFor(graph);
  EXPECT_EQ(overflowsOf(graph, inputs).whole, Names{});
  inputs[0].as<float>()[5] = 1e6;
  const engine::WideNodes wide = overflowsOf(graph, inputs);
  EXPECT_EQ(wide.whole, Names{R"(MatMul "y")"});
  EXPECT_LT(errorOf(graph, inputs, wide), toleranceOf(Float32));
}

TEST(Overflow, AMaskRaisesNoAlarm) {
  const Graph graph = modelOf(R"((float[8,32] q, float[32,8] k, float[8,32] v, bool[8] keep)
      => (float[] y) <float zero = {0}, float never = {-1e9}> {
    mask = Where(keep, zero, never)
    scores = MatMul(q, k)
    masked = Add(scores, mask)
    weights = Softmax(masked)
    y = MatMul(weights, v) })");
  const std::vector<Tensor> inputs = inputsFor(graph);
  inputs[3].as<bool>()[0] = false;
  const engine::WideNodes wide = overflowsOf(graph, inputs);
  EXPECT_TRUE(wide.results.empty() && wide.whole.empty());
}

// tests/models/test_networks.py runs this one, with the zoo's file.
TEST(Overflow, FlanT5) {
  const char* path = std::getenv("SMALTI_FLAN_T5");
  if (path == nullptr) GTEST_SKIP() << "SMALTI_FLAN_T5 does not name the encoder";
  const Graph graph = importers::OnnxModel::fromFile(path).toGraph();
  const auto inputsOf = [](const std::vector<int64_t>& tokens) {
    const Tensor ids(Int64, {1, std::ssize(tokens)}), mask(Int64, ids.shape());
    std::ranges::copy(tokens, ids.as<int64_t>().begin());
    std::ranges::fill(mask.as<int64_t>(), 1);
    return std::vector{ids, mask};
  };
  // "I live by the sea." and "Is the sky blue? Answer yes or no."
  const engine::WideNodes wide = overflowsOf(graph, inputsOf({27, 619, 57, 8, 2805, 5, 1}));
  const auto other = inputsOf({27, 7, 8, 5796, 1692, 58, 11801, 4273, 42, 150, 5, 1});
  EXPECT_THROW(errorOf(graph, other, {}), Error);
  const double error = errorOf(graph, other, wide);
  std::cout << wide.results.size() << " wide results and " << wide.whole.size()
            << " wide products leave an error of " << error << '\n';
  EXPECT_LT(error, 1e-2);
}

}  // namespace
}  // namespace smalti::internal::tests
