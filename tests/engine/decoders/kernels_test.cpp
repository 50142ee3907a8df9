// The kernels of a step, one at a time, against the reference interpreter.

#include <gmock/gmock.h>

#include <cmath>

#include "engine/compiler/fusion/lower_graph.h"
#include "engine/compiler/service/write_bucket.h"
#include "engine/devices/cpu/cpu_device.h"
#include "engine/runtime/loading/buckets.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/engine/decoders/model_text.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using testing::HasSubstr;
using testing::MatchesRegex;

/// Runs the favourite candidates and the last ones, and gives the former's names.
std::string check(const Graph& graph, const Machine& machine, const SymbolValues& sizes = {}) {
  const std::vector<Tensor> inputs = inputsFor(graph, sizes), expected = interpret(graph, inputs);
  CheckedRun run;
  for (const bool favourite : {false, true}) {
    if (!favourite && machine.precision == ElementType::Float32) continue;
    const auto choose = [&](const codegen::Kernel&, size_t count) {
      return favourite ? 0 : count - 1;
    };
    run = runAndCompare(graph, machine.device, inputs, expected,
                        {.precision = machine.precision, .choose = choose});
    EXPECT_EQ(run.failure, "") << machine.name << ": " << run.programs;
  }
  return run.programs;
}

bool isGpu(const Machine& machine) { return machine.device->target().isGpu(); }

TEST(Gemv, ANormAndAGatedPairAreOneKernel) {
  const Graph graph = modelOf(R"(
      (float[3,1,1100] x, float[1100] Scale, float[1100] Shift, float[1100,122] Gate,
       float[1100,122] Up, float[122] Bias) => (float[] y) {
        n = LayerNormalization(x, Scale, Shift)
        g = MatMul(n, Gate)  s = Sigmoid(g)  a = Mul(g, s)
        u = MatMul(n, Up)  b = Add(u, Bias)
        y = Mul(a, b)
      })");
  for (Machine machine : machines()) {
    if (!isGpu(machine)) continue;
    EXPECT_THAT(check(graph, machine), MatchesRegex("gemv[^ ]*"));
    if (machine.precision == ElementType::Float32) continue;
    machine.precision = ElementType::BFloat16;
    check(graph, machine);
  }
}

TEST(Gemv, RowsTooLongToStageAreReadInPlace) {
  const Graph graph = modelOf(R"(
      (float[4,9001] x, float[9001,17] W, float[4,17] skip) => (float[] y) {
        p = MatMul(x, W)  y = Add(p, skip)
      })");
  for (const Machine& machine : machines()) {
    if (!isGpu(machine)) continue;
    EXPECT_THAT(check(graph, machine), MatchesRegex("gemv[^ ]*"));
  }
}

TEST(Gemv, TakesOneRowOfADynamicBatchWithTheSumsOfAFoldedNorm) {
  const Graph graph = modelOf(R"(
      (float[n,24] x, float[24,520] First, float[520] Scale, float[520] Shift, float[520,264] Up,
       float[264,520] Down) => (float[] y) {
        h = MatMul(x, First)  normed = LayerNormalization(h, Scale, Shift)
        u = MatMul(normed, Up)  r = Relu(u)  d = MatMul(r, Down)  y = Add(d, normed)
      })");
  EXPECT_THAT(check(graph, machines()[1], {{"n", 1}}),
              testing::AllOf(HasSubstr("gemv"), testing::Not(HasSubstr("reduce"))));
  EXPECT_THAT(check(graph, machines()[1], {{"n", 2}}), testing::Not(HasSubstr("gemv")));
}

void checkStaysPacked(const Graph& graph, int bits, int64_t rows = 1) {
  for (const Machine& machine : machines()) {
    const bool isHalf = machine.precision != ElementType::Float32;
    const std::string expected = !isGpu(machine) ? fmt::format("contract_{}bit", bits)
                                 : isHalf && !engine::symbolsOf(graph).empty() ? "quantised_matmul"
                                 : rows <= 16                                  ? "gemv"
                                                                               : "pointwise";
    EXPECT_THAT(check(graph, machine, {{"n", rows}}), HasSubstr(expected)) << machine.name;
  }
}

TEST(PackedWeights, MatMulNBits) {
  for (const auto& [bits, rows] : {std::pair(4, "1"), {8, "2"}, {4, "n"}, {8, "n"}}) {
    ModelText text;
    text.line("y = Relu(" + text.product("x", 200, 45, bits) + ")");
    const Graph graph =
        text.finish(fmt::format("(float[{},200] x) => (float[] y)", rows)).toGraph();
    for (const int64_t n : {1, 11, 17}) {
      if (n == 1 || *rows == 'n') checkStaysPacked(graph, bits, n);
    }
  }
}

TEST(PackedWeights, OneColumnOfSeveralRowsOnTheCpu) {
  ModelText text;
  text.line("y = Identity(" + text.product("x", 128, 1, 4) + ")");
  const Graph graph = text.finish("(float[2,128] x) => (float[] y)").toGraph();
  for (const Machine& machine : machines()) {
    if (isGpu(machine)) continue;
    EXPECT_THAT(check(graph, machine), HasSubstr("contract_4bit"));
  }
}

TEST(PackedWeights, HugeAndInfiniteActivationsOnTheCpu) {
  ModelText text;
  text.line("y = Identity(" + text.product("x", 200, 45, 4) + ")");
  const Graph graph = text.finish("(float[1,200] x) => (float[] y)").toGraph();
  for (const double large : {3e38, -HUGE_VAL}) {
    std::vector<Tensor> inputs = inputsFor(graph, {});
    inputs[0].set(70, large);
    const CheckedRun run =
        runAndCompare(graph, engine::openCpu(1), inputs, interpret(graph, inputs));
    EXPECT_THAT(run.programs, HasSubstr("contract_4bit"));
    EXPECT_EQ(run.failure, "") << large;
  }
}

TEST(PackedWeights, OnlyAccuracyLevelFourRoundsActivationsOnTheCpu) {
  if (!__builtin_cpu_supports("x86-64-v3")) GTEST_SKIP() << "this CPU has no AVX2";
  for (const int level : {0, 1, 3, 4}) {
    ModelText text;
    const std::string codes = text.codes("uint8", {40, 4, 16});
    text.line(fmt::format(
        "y = com.microsoft.MatMulNBits<K = 128, N = 40, block_size = 32, accuracy_level = {}>"
        "(x, {}, {})",
        level, codes, text.floats({40, 4}, 0, 0.05)));
    const Graph graph = text.finish("(float[3,128] x) => (float[] y)").toGraph();
    std::vector<Tensor> inputs = inputsFor(graph, {});
    // Whole steps, with 127 of them in each block, lose nothing.
    for (int i = 0; level == 4 && i < 3 * 128; ++i)
      inputs[0].set(i, (i % 32 == 0 ? 127 : i * 37 % 255 - 127) / 64.0);
    const CheckedRun run =
        runAndCompare(graph, engine::openCpu(2), inputs, interpret(graph, inputs));
    EXPECT_EQ(run.programs.find("int8") != std::string::npos, level == 4) << run.programs;
    EXPECT_EQ(run.failure, "") << level;
    const std::vector<std::string>& nodes = graph[graph.outputs[0].value].origins;
    const engine::Settings wide{.wide = {.whole = {nodes.begin(), nodes.end()}}};
    EXPECT_THAT(
        runAndCompare(graph, engine::openCpu(2), inputs, interpret(graph, inputs), wide).programs,
        testing::Not(HasSubstr("int8")));
  }
}

TEST(PackedWeights, ScalesAreNarrowedOnlyIfThatLosesNothing) {
  for (const ElementType origin : {ElementType::BFloat16, ElementType::Float32}) {
    ModelText text;
    const std::string codes = text.codes("uint8", {40, 4, 16});
    text.line(
        fmt::format("y = com.microsoft.MatMulNBits<K = 128, N = 40, block_size = 32>(x, {}, {})",
                    codes, text.floats({40, 4}, 0, 0.05)));
    Graph graph = text.finish("(float[3,128] x) => (float[] y)").toGraph();
    const auto holdsScales = [](const Value& value) {
      return std::holds_alternative<Constant>(value.definition) && value.shape == Shape{40, 4} &&
             isFloat(value.type);
    };
    for (Value& value : graph.values) {
      if (!holdsScales(value)) continue;
      Tensor& scales = std::get<Constant>(value.definition).tensor;
      const Exprs i = axesOf(value.shape);
      scales = tabulate(value.type, i, cast(load(0, value.type, i), origin),
                        [&](int) { return scales; });
    }
    const Machine& cpu = machines()[0];
    check(graph, cpu);
    const Graph lowered = engine::lowerGraph(graph, cpu.device->target(), cpu.precision).graph;
    const auto scales = std::ranges::find_if(lowered.values, holdsScales);
    ASSERT_NE(scales, lowered.values.end());
    EXPECT_EQ(scales->type, origin);
  }
}

TEST(PackedWeights, ZeroPointsAndHalfScales) {
  for (const bool whole : {true, false}) {
    ModelText text;
    const std::string words = text.codes("uint8", {40, 80, 8});
    const std::string scales = text.floats({40, 80}, 0, 0.01, ElementType::Float16);
    const std::string zeros =
        whole ? text.codes("uint8", {40, 40}) : text.floats({40, 80}, 8, 3, ElementType::Float16);
    text.line(fmt::format(
        "y = com.microsoft.MatMulNBits<K = 1280, N = 40, bits = 4, block_size = 16>(x, {}, {}, {})",
        words, scales, zeros));
    checkStaysPacked(text.finish("(float16[1,1280] x) => (float16[] y)").toGraph(), 4);
  }
}

TEST(PackedWeights, BlockedDequantizeLinear) {
  for (const std::string_view type : {"int4", "uint4", "int8"}) {
    const int bits = type.back() - '0';
    ModelText text;
    const std::string codes = text.codes(type, {320, 36}), zeros = text.codes(type, {3, 36});
    const std::string weights =
        text.node(fmt::format("DequantizeLinear<axis = 0, block_size = 128>({}, {}, {})", codes,
                              text.floats({3, 36}, 0, 0.1 / (1 << bits)), zeros));
    text.line("y = MatMul(x, " + weights + ")");
    checkStaysPacked(text.finish("(float[1,320] x) => (float[] y)").toGraph(), bits);
  }
}

TEST(DecodeAttention, DividesLongKeysAndKeepsMaskedRows) {
  // One row's mask is the lowest float everywhere, which leaves its weights even.
  const Graph graph = modelOf(R"(
      (float[2,1,1,80] q, float[2,1,n,80] k, float[2,1,n,24] v, bool[2,1,1,n] keep) => (float[] y)
      <float lowest = {-3.4028235e38}, float scale = {0.2}, bool[2,1,1,1] row = {1, 0}> {
        t = Transpose<perm = [0,1,3,2]>(k)  s = MatMul(q, t)  c = Mul(s, scale)
        kept = And(keep, row)  m = Where(kept, c, lowest)
        p = Softmax(m)  y = MatMul(p, v)
      })");
  for (const Machine& machine : machines()) {
    for (const int64_t keys : {1, 333})
      EXPECT_THAT(check(graph, machine, {{"n", keys}}), HasSubstr("decode_attention"));
  }
}

}  // namespace
}  // namespace smalti::internal::tests
