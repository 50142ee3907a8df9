// Whole models through the CPU's own fusions, against the interpreter.

#include <gtest/gtest.h>

#include <algorithm>

#include "engine/compiler/fusion/lower_graph.h"
#include "engine/devices/cpu/cpu_device.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti::internal::engine {
namespace {

using namespace tests;

/// This machine's instructions, with the schedules of vectors of `bytes`.
codegen::Target targetOf(int processors, int bytes = 0) {
  codegen::Target target = codegen::hostTarget(processors);
  if (bytes > 0) target.vectorBytes = bytes;
  target.level2Bytes = 64 << 10;  // So that small images come in several bands
  return target;
}

/// Gives the programs' names.
std::string expectRight(const Graph& graph, const codegen::Target& target,
                        const SymbolValues& sizes = {}, const Settings& settings = {}) {
  const std::vector<Tensor> inputs = inputsFor(graph, sizes);
  const CheckedRun run =
      runAndCompare(graph, openCpu(target, 2), inputs, interpret(graph, inputs), settings);
  EXPECT_EQ(run.failure, "") << run.programs;
  return run.programs;
}

/// An inverted residual block, up to its squeeze.
Graph blockOf(std::string_view image, int channels, std::string_view filter,
              std::string_view attributes, std::string_view more = "") {
  return modelOf(fmt::format(
      R"((float[{0}] x, float[12,4,1,1] A, float[{1},12,1,1] W, float[{1}] B, float[{1},1,{2}] D, float[{1}] C,
          float[4,{1},1,1] V)
        => (float[] y, float[] mean{4}) {{
      a = Conv(x, A)  e = Conv(a, W, B)  s = Sigmoid(e)  wide = Mul(e, s)
      d = Conv <group = {1}, {3}> (wide, D, C)  r = HardSwish(d)  mean = GlobalAveragePool(r)
      y = Conv(r, V) }})",
      image, channels, filter, attributes, more));
}

using Neighbours = std::pair<bool, bool>;

/// Whether the depthwise kernel has its product, and its pooling.
Neighbours neighboursIn(const Graph& graph, const codegen::Target& target) {
  const std::vector<codegen::Kernel> kernels =
      lowerGraph(graph, target, ElementType::Float32).kernels;
  for (const codegen::Kernel& kernel : kernels) {
    if (kernel.stages.size() > 1)
      return {kernel.stages[0].is<Contract>(), kernel.stages.back().is<codegen::Reductions>()};
  }
  return {};
}

TEST(DepthwiseOnCpu, TakesInBothNeighboursOnSmallImages) {
  for (const Graph& graph :
       {blockOf("2,4,7,7", 83, "5,5", "pads = [2,2,2,2]"),
        blockOf("1,4,14,10", 72, "3,3", "pads = [0,0,0,0], strides = [2,3]"),
        blockOf("1,4,1,2", 96, "3,3", "pads = [4,3,2,2], dilations = [2,2]")}) {
    for (const codegen::Target& target : {targetOf(1), targetOf(2, 64)}) {
      EXPECT_EQ(neighboursIn(graph, target), Neighbours(true, true));
      expectRight(graph, target);
    }
  }
}

TEST(DepthwiseOnCpu, ExpandsLargeImagesInBands) {
  for (const Graph& graph : {blockOf("1,4,61,40", 48, "3,3", "pads = [1,1,1,1], strides = [2,2]"),
                             blockOf("1,4,70,23", 32, "5,3", "pads = [9,0,9,1]")}) {
    EXPECT_EQ(neighboursIn(graph, targetOf(3)), Neighbours(true, false));
    expectRight(graph, targetOf(3));
  }
}

TEST(DepthwiseOnCpu, ExpandsImagesOfAnySize) {
  const Graph graph = blockOf("n,4,h,w", 40, "3,3", "pads = [1,1,1,1], strides = [2,2]");
  EXPECT_EQ(neighboursIn(graph, targetOf(2)), Neighbours(true, false));
  expectRight(graph, targetOf(2), {{"n", 2}, {"h", 37}, {"w", 22}});
  expectRight(graph, targetOf(2), {{"n", 1}, {"h", 1}, {"w", 1}});
}

TEST(DepthwiseOnCpu, StaysApartWhereThreadsWouldIdleOrTheProductIsNeeded) {
  const auto block = [](std::string_view more) {
    return blockOf("1,4,7,7", 32, "3,3", "pads = [1,1,1,1]", more);
  };
  EXPECT_EQ(neighboursIn(block(""), targetOf(64)), Neighbours(false, false));
  EXPECT_EQ(neighboursIn(block(", float[] wide"), targetOf(1)), Neighbours(false, true));
}

/// `node` takes x and W, each quantised and dequantised as the lines of `parameters` say.
Graph quantised(std::string_view ports, std::string_view parameters, int axis,
                std::string_view node) {
  return modelOf(fmt::format(R"(({}) => (float[] y) {{
      xs = Constant <value = float {{0.03}}> ()  {}
      xq = QuantizeLinear(x, xs, xz)  a = DequantizeLinear(xq, xs, xz)
      wq = QuantizeLinear <axis = {}> (W, ws, wz)  w = DequantizeLinear <axis = {}> (wq, ws, wz)
      y = {} }})",
                             ports, parameters, axis, axis, node));
}

bool multipliesIntegers(const std::string& programs) {
  return programs.find("matmul_int") != std::string::npos ||
         programs.find("matmul_uint") != std::string::npos;
}

constexpr std::string_view perChannel = R"(xz = Constant <value = uint8 {117}> ()
    ws = Constant <value = float[3] {0.002, 0.001, 0.004}> ()
    wz = Constant <value = int8[3] {0, 0, 0}> ())";
constexpr std::string_view uneven = R"(xz = Constant <value = int8 {-9}> ()
    ws = Constant <value = float[3] {0.002, 0.001, 0.004}> ()
    wz = Constant <value = uint8[3] {0, 131, 255}> ())";

TEST(QuantisedOnCpu, ProductsOfDequantisedBytesAreOfIntegers) {
  for (const std::string_view parameters : {perChannel, uneven}) {
    for (const Graph& graph :
         {quantised("float[2,9,70] x, float[70,3] W", parameters, 1, "MatMul(a, w)"),
          quantised("float[5,70] x, float[3,70] W, float[3] B", parameters, 0,
                    "Gemm <transB = 1, alpha = 0.5> (a, w, B)"),
          quantised("float[2,5,9,8] x, float[3,5,3,3] W, float[3] B", parameters, 0,
                    "Conv <pads = [1,2,1,0]> (a, w, B)")}) {
      EXPECT_TRUE(multipliesIntegers(expectRight(graph, targetOf(2))))
          << toString(graph).substr(0, 200);
    }
  }
}

TEST(QuantisedOnCpu, ScalesAlongTheDepthStayInFloats) {
  const Graph graph = quantised("float[9,3] x, float[3,20] W", perChannel, 0, "MatMul(a, w)");
  EXPECT_FALSE(multipliesIntegers(expectRight(graph, targetOf(2))));
}

TEST(QuantisedOnCpu, DynamicQuantisationMultipliesBytes) {
  const Graph graph = modelOf(R"((float[n,70] x, float[70,24] W) => (int32[] y) {
      ws = Constant <value = float {0.002}> ()  wz = Constant <value = int8 {0}> ()
      w = QuantizeLinear(W, ws, wz)  q, scale, zero = DynamicQuantizeLinear(x)
      y = MatMulInteger(q, w, zero, wz) })");
  EXPECT_TRUE(multipliesIntegers(expectRight(graph, targetOf(2), {{"n", 11}})));
}

TEST(BFloatOnCpu, RoundsTheOperandsOfWeightedProductsOrIsRefused) {
  const Graph graph =
      modelOf(R"((float[2,20,9,9] x, float[40,20,3,3] W, float[9,33] M) => (float[] y) {
      c = Conv <pads = [1,1,1,1]> (x, W)  r = Relu(c)  y = MatMul(r, M) })");
  const FusedModel model =
      lowerGraph(graph, codegen::namedTarget("sapphirerapids"), ElementType::BFloat16);
  EXPECT_EQ(std::ranges::count(model.kernels, ElementType::BFloat16,
                               [](const auto& it) { return it.mainStage().operandType; }),
            2);

  const Settings settings{.precision = ElementType::BFloat16};
  const std::vector<Tensor> inputs = inputsFor(graph);
  const CheckedRun refused =
      runAndCompare(graph, openCpu(codegen::namedTarget("x86-64")), inputs, {}, settings);
  EXPECT_NE(refused.failure.find("or a CPU with AMX"), std::string::npos) << refused.failure;
  if (targetOf(2).bfloatDots == codegen::DotUnit::None) return;
  EXPECT_NE(expectRight(graph, targetOf(2), {}, settings).find("bfloat16"), std::string::npos);
}

}  // namespace
}  // namespace smalti::internal::engine
