// Huge numbers, subnormals, infinities and NaNs go where the standard sends them, or the run fails.

#include <gmock/gmock.h>

#include <cmath>

#include "ops/support/error.h"
#include "tests/engine/numerics/machines.h"

namespace smalti::internal::tests {
namespace {

using enum ElementType;
using namespace testing;

class Range : public OnMachine {};
INSTANTIATE_TEST_SUITE_P(Numerics, Range, ValuesIn(everyMachine()), OnMachine::nameOf);

std::vector<Machine> float32Machines() {
  std::vector<Machine> all = gpusAt(Float32);
  all.push_back(everyMachine().front());
  return all;
}

class FullRange : public OnMachine {};
INSTANTIATE_TEST_SUITE_P(Numerics, FullRange, ValuesIn(float32Machines()), OnMachine::nameOf);

class HalfPrecision : public OnMachine {};
INSTANTIATE_TEST_SUITE_P(Numerics, HalfPrecision, ValuesIn(gpusAt(Float16)), OnMachine::nameOf);

TEST_P(Range, SubnormalsAreKept) {
  EXPECT_THAT(
      resultOf("(float[1] x) => (float[] y) <float tiny = {1e-38}> { s = Add(x, tiny) y = Log(s) }",
               {{0}}),
      ElementsAre(DoubleNear(-87.498, 1e-3)));
}

TEST_P(FullRange, AnInfiniteWeightOverThePaddingGivesNaN) {
  EXPECT_THAT(resultOf(R"((float[1,1,1] x) => (float[] y) <float[1,1,3] t = {0, 1, 1}> {
                  w = Reciprocal(t) y = Conv<pads = [1, 1]>(x, w) })",
                       {{2}}),
              ElementsAre(IsNan()));
}

TEST_P(Range, BFloat16FunctionsCoverItsWholeRange) {
  EXPECT_THAT(resultOf("(bfloat16[3] a, bfloat16[3] b) => (bfloat16[] y) { y = Div(a, b) }",
                       {{0x1.8p127, 0x1p-129, 1}, {0x1p127, 0x1p-130, 0x1p127}}),
              ElementsAre(1.5, 2, 0x1p-127));
  EXPECT_THAT(resultOf("(bfloat16[1] x) => (bfloat16[] y) { y = Exp(x) }", {{-88}}),
              ElementsAre(DoubleNear(std::exp(-88.0), 1e-40)));
}

TEST_P(Range, TinyActivationsKeepTheirBitsBesidePackedWeights) {
  if (GetParam().precision != Float32 || GetParam().name.ends_with("tf32"))
    GTEST_SKIP() << "It narrows activations";
  const Graph graph = modelOf(R"((float[1,64] x, float[64,40] W) => (float[] y)
      <float tiny = {1e-36}, float[2,1] steps = {0.03, 0.04}, int64[2] shape = {2, 40}, int4 zero = {0}, float step = {0.03}> {
      codes = QuantizeLinear(W, step, zero) scales = Expand(steps, shape)
      w = DequantizeLinear<axis = 0, block_size = 32>(codes, scales) v = Mul(x, tiny) y = MatMul(v, w) })",
                              21);
  EXPECT_THAT(expectAsInterpreted(graph, inputsFor(graph)),
              AnyOf(HasSubstr("4bit"), HasSubstr("gemv")));
}

TEST_P(Range, AHugeInputWithAWeightOfZeroLeavesTheSumAlone) {
  if (GetParam().precision != Float32) GTEST_SKIP() << "The input overflows";
  const Graph graph = modelOf(R"((float[1,64] x, float[63,40] W) => (float[] y)
      <float[2,1] steps = {0.03, 0.04}, int64[2] shape = {2, 40}, int4 zero = {0}, float step = {0.03}, int64[4] pads = {1, 0, 0, 0}> {
      padded = Pad(W, pads) codes = QuantizeLinear(padded, step, zero) scales = Expand(steps, shape)
      w = DequantizeLinear<axis = 0, block_size = 32>(codes, scales) y = MatMul(x, w) })",
                              21);
  std::vector<Tensor> inputs = inputsFor(graph);
  inputs[0].set(0, 2e9);
  expectAsInterpreted(graph, inputs);
  inputs[0].set(1, 3e38);  // Which overflows beside a code, but not beside its weight
  expectAsInterpreted(graph, inputs);
}

TEST_P(Range, AFoldedScaleDoesNotOverflowTheTermsOfASum) {
  if (GetParam().precision != Float32) GTEST_SKIP() << "The input overflows";
  EXPECT_THAT(
      resultOf(R"((float[1,2] x) => (float[] y) <float[2,2] w = {1, -1, -1, 1}, float c = {64}> {
      p = MatMul(x, w) y = Mul(p, c) })",
               {{0x1p125}}),
      Each(0));
}

TEST_P(Range, HugeTermsCancelBeforeRequantisation) {
  if (GetParam().precision != Float32) GTEST_SKIP() << "The inputs overflow";
  const Graph graph =
      modelOf(R"((float[8,8] x, float[8,8] W, float[8,8] up, float[8,8] down) => (uint8[] q)
      <float scale = {0.1}, uint8 zero = {128}> { scores = MatMul(x, W) raised = Add(scores, up)
      lowered = Add(raised, down) q = QuantizeLinear(lowered, scale, zero) })");
  std::vector<Tensor> inputs = inputsFor(graph);
  inputs[1].set(0, 3e38);
  inputs[2].set(0, -2e38);
  EXPECT_EQ(run(graph, inputs)[0].realAt(0), 255);
}

TEST_P(Range, AMaskSurvivesRequantisation) {
  const Graph graph = modelOf(R"((float[8,8] x, float[8,8] W, bool[8,8] seen) => (uint8[] q)
      <float lowest = {-3.4028234e38}, float scale = {0.1}, uint8 zero = {128}> {
      scores = MatMul(x, W) unseen = Not(seen) hidden = Cast<to = 1>(unseen) penalty = Mul(hidden, lowest)
      masked = Add(scores, penalty) q = QuantizeLinear(masked, scale, zero) })");
  const std::vector<Tensor> inputs = inputsFor(graph);
  const Tensor actual = run(graph, inputs)[0], expected = interpret(graph, inputs)[0];
  for (int64_t next = 0; next < actual.elements(); ++next)
    EXPECT_NEAR(actual.realAt(next), expected.realAt(next), GetParam().name == "cpu" ? 0 : 1)
        << next;
}

TEST_P(Range, AScaleIsNotFoldedIntoWeightsThatItWouldOverflow) {
  const bool half = GetParam().precision == Float16;
  const Graph graph = modelOf(fmt::format(R"((float[8,8] x, float[8,8] W) => (float[] y)
      <float large = {{{}}}, float small = {{{}}}, float c = {{60}}> {{
      w = Mul(W, large) v = Mul(x, small) p = MatMul(v, w) y = Mul(p, c) }})",
                                          half ? 6e4 : 3e38, half ? 1e-2 : 1e-30));
  expectAsInterpreted(graph, inputsFor(graph));
}

TEST_P(Range, SeveralSmallScalesDoNotFlushWeights) {
  const Graph graph = modelOf(
      R"((float16[8,32] x, float16[32,32] W) => (float16[] y) <float small = {0.02}, float large = {3000}> {
      c = CastLike(small, x) d = CastLike(large, x) v = Mul(x, d) p = MatMul(v, W) q = Mul(p, c) r = Mul(q, c) y = Mul(r, c) })");
  expectAsInterpreted(graph, inputsFor(graph));
}

TEST_P(Range, ANanInAnImageReachesOnlyTheOutputsThatReadIt) {
  for (const char* layer :
       {"(float[1,3,20,22] x, float[16,3,7,7] W) => (float[] y) { y = Conv<strides = [2,2], pads = "
        "[3,3,3,3]>(x, W) }",
        "(float[1,3,20,22] x, float[16,3,3,3] W) => (float[] y) { y = Conv<strides = [2,2]>(x, W) "
        "}",
        "(float[1,12,9,11] x, float[16,12,5,5] W) => (float[] y) { y = Conv<strides = [2,3]>(x, W) "
        "}",
        "(float[1,2,7,8,9] x, float[16,2,5,5,3] W) => (float[] y) { y = Conv<strides = [2,2,2]>(x, "
        "W) }",
        "(float[1,1,400] x, float[16,1,11] W) => (float[] y) { y = Conv<strides = [5]>(x, W) }"}) {
    const Graph graph = modelOf(layer);
    for (const double special : {NAN, INFINITY}) {
      std::vector<Tensor> inputs = inputsFor(graph);
      for (const int64_t place : {97, 206, 333}) inputs[0].set(place, special);
      expectAsInterpreted(graph, inputs);
    }
  }
}

TEST_P(Range, AttentionZeroesOnlyWhatTheModelDoes) {
  constexpr std::string_view spellings[] = {
      // PyTorch's export zeroes the weights of any row that has a NaN.
      "t = Transpose<perm = [0,1,3,2]>(k) s = MatMul(q, t) m = Where(mask, s, out) w = Softmax(m) "
      "bad = IsNaN(w) p = Where(bad, zero, w) y = MatMul(p, v)",
      // ONNX's Attention zeroes those of a row that is all masked.
      "t = Transpose<perm = [0,1,3,2]>(k) s = MatMul(q, t) b = Where(mask, zero, out) m = Add(s, "
      "b) w = Softmax(m) "
      "any = ReduceMax(mask, last) p = Where(any, w, zero) y = MatMul(p, v)"};
  for (const std::string_view spelling : spellings) {
    for (const int queries : {1, 5}) {
      const Graph graph = modelOf(
          fmt::format("(float[4,1,{0},16] q, float[4,1,70,16] k, float[4,1,70,16] v, "
                      "bool[4,1,{0},70] mask) => (float[] y) "
                      "<float out = {{-inf}}, float zero = {{0}}, int64[1] last = {{3}}> {{ {1} }}",
                      queries, spelling));
      std::vector<Tensor> inputs = inputsFor(graph);
      constexpr int64_t sequence = 70 * 16;
      // The first sequence has a NaN key, the second a NaN token, and the third a NaN value. The
      // first query of the last two sees no key, and the last of those is NaN.
      for (const int64_t place : {int64_t{3}, sequence + 3}) inputs[1].set(place, NAN);
      for (const int64_t place : {sequence + 3, 2 * sequence + 20}) inputs[2].set(place, NAN);
      for (const int64_t row : {2 * queries, 3 * queries}) {
        for (int key = 0; key < 70; ++key) inputs[3].set(row * 70 + key, 0);
      }
      inputs[0].set(3 * queries * 16, NAN);
      EXPECT_THAT(expectAsInterpreted(graph, inputs),
                  AnyOf(HasSubstr("attention"), HasSubstr("decode_attention")));
    }
  }
}

TEST_P(FullRange, SubnormalHalvesAreMultiplied) {
  EXPECT_THAT(resultOf("(float16[20,32] a, float16[32,24] b) => (float16[] y) { y = MatMul(a, b) }",
                       {{0x1p-20}, {1024}}),
              Each(0x1p-5));
}

/// Attention of `queries` queries over 300 keys, whose scores are the bias `m` or q * k.
std::string attentionOver(int queries, std::string_view scale = "1") {
  return fmt::format(R"((float[{},16] q, float[16,300] k, float[300] m, float[300,16] v) =>
      (float[] y) <float c = {{{}}}> {{ a = Mul(q, c) b = Mul(k, c) s = MatMul(a, b) t = Add(s, m)
      w = Softmax(t) y = MatMul(w, v) }})",
                     queries, scale);
}

TEST_P(FullRange, AttentionKeepsSubnormalWeights) {
  // The key with the largest score has a value of zero, and comes before the other or after it.
  for (const int queries : {1, 5}) {
    for (const auto& [top, other] : {std::pair(0, 1), {0, 299}, {299, 0}}) {
      std::vector<double> bias(300, -1e4), values(300 * 16, 1e30);
      bias[top] = 0;
      bias[other] = -95;
      std::fill_n(values.begin() + top * 16, 16, 0);
      const double expected = std::exp(-95.0) * 1e30;
      EXPECT_THAT(resultOf(attentionOver(queries), {{0}, {0}, bias, values}),
                  Each(DoubleNear(expected, expected * 1e-3)));
    }
  }
}

TEST_P(FullRange, AttentionAveragesHugeValues) {
  for (const int queries : {1, 5}) {
    EXPECT_THAT(resultOf(attentionOver(queries), {{0}, {0}, {0}, {3e38}}),
                Each(DoubleNear(3e38, 3e33)));
  }
}

TEST_P(FullRange, AttentionScalesItsQueriesBeforeTheyOverflow) {
  // q * k is 1.6e39, and a sixteenth of it is in range.
  for (const int queries : {1, 5}) {
    EXPECT_THAT(resultOf(attentionOver(queries, "0.25"), {{1e19}, {1e19}, {0}, {2}}),
                Each(DoubleNear(2, 1e-5)));
  }
}

TEST_P(FullRange, Float64AttentionTellsHugeScoresApart) {
  const std::string model = R"((double[5,16] q, double[16,16] k, double[16,16] v) => (double[] y)
      <double scale = {0.125}> { p = MatMul(q, k) s = Mul(p, scale) w = Softmax(s) y = MatMul(w, v) })";
  // Every second key scores one more, and only those have a value.
  std::vector<double> values(32);
  std::fill_n(values.begin() + 16, 16, 1);
  for (const double huge : {0x1p30, 0x1p45}) {
    EXPECT_THAT(resultOf(model, {{1}, {huge, huge + 0.5}, values}),
                Each(DoubleNear(1 / (1 + std::exp(-1)), 1e-12)));
  }
}

Tensor onCpu(const Graph& graph, const std::vector<Tensor>& inputs, size_t candidate) {
  const auto choose = [&](const auto&, size_t count) { return candidate % count; };
  return engine::runGraph(graph, engine::openCpu(2), inputs, {.choose = choose})[0];
}

std::vector<Tensor> imageWith(const Graph& graph, double outlier) {
  std::vector<Tensor> inputs = inputsFor(graph);
  for (const int64_t place : {0, 24 * 5 + 6, 24 * 14 + 15, 24 * 23 + 9})
    inputs[0].set(place, outlier);
  return inputs;
}

TEST(Winograd, LeavesAloneTheOutputsThatNeverReadAHugeInput) {
  const Graph graph = modelOf(
      "(float[1,32,24,24] x, float[32,32,3,3] W) => (float[] y) { y = Conv<pads = [1,1,1,1]>(x, W) "
      "}");
  const Tensor clean = interpret(graph, imageWith(graph, 0))[0];
  const Tensor readers = interpret(graph, imageWith(graph, NAN))[0];
  for (const double huge : {1e2, 1e3, 1e4, 1e9, 1e30}) {
    for (const size_t candidate : {0, 1, 2}) {
      const Tensor actual = onCpu(graph, imageWith(graph, huge), candidate);
      for (int64_t next = 0; next < actual.elements(); ++next) {
        if (std::isnan(readers.realAt(next))) continue;
        ASSERT_NEAR(actual.realAt(next), clean.realAt(next), 1e-4)
            << huge << " by candidate " << candidate << " at " << next;
      }
    }
  }
}

TEST(Winograd, IgnoresAHugeInputUnderAMaskedTap) {
  // As in PixelCNN. The last pixel of the image is then read by no output.
  const Graph graph = modelOf(R"((float[1,32,24,24] x, float[32,32,3,3] W) => (float[] y)
      <float[3,3] mask = {1,1,1,1,0,0,0,0,0}> { w = Mul(W, mask) y = Conv<pads = [1,1,1,1]>(x, w) })");
  std::vector<Tensor> inputs = inputsFor(graph);
  inputs[0].set(24 * 24 - 1, 1e8);
  for (const size_t candidate : {0, 1, 2})
    EXPECT_EQ(difference(onCpu(graph, inputs, candidate), interpret(graph, inputs)[0], 1e-5), "");
}

TEST(Winograd, IgnoresAHugeInputUnderAPrunedWeight) {
  const Graph graph =
      modelOf(R"((float[1,32,24,24] x, float[32,32,3,3] W) => (float[] y) <float zero = {0}> {
      w = Max(W, zero) y = Conv<pads = [1,1,1,1]>(x, w) })");
  const Tensor clean = interpret(graph, imageWith(graph, 0))[0];
  const Tensor expected = interpret(graph, imageWith(graph, 1e9))[0];
  for (const size_t candidate : {0, 1, 2}) {
    const Tensor actual = onCpu(graph, imageWith(graph, 1e9), candidate);
    for (int64_t next = 0; next < actual.elements(); ++next) {
      if (expected.realAt(next) != clean.realAt(next)) continue;
      ASSERT_NEAR(actual.realAt(next), clean.realAt(next), 1e-4) << candidate << " at " << next;
    }
  }
}

TEST(Winograd, MultipliesAnInfinityByEachWeightAsItIs) {
  const Graph graph = modelOf(R"((float[1,32,24,24] x, float[32,32,3,3] W) => (float[] y) {
      y = Conv<pads = [1,1,1,1]>(x, W) })");
  const std::vector<Tensor> inputs = imageWith(graph, INFINITY);
  for (const size_t candidate : {0, 1, 2})
    EXPECT_EQ(difference(onCpu(graph, inputs, candidate), interpret(graph, inputs)[0], 1e-5), "");
}

TEST_P(HalfPrecision, ASkippedWeightStillMeetsANan) {
  const Graph graph = modelOf(R"((float[200,1536] x, float[384,4,440] W) => (float[] y)
      <int64[1] two = {2}, int64[1] one = {1}, float zero = {0}, int64[2] shape = {1536, 440}> {
      top, at = TopK<axis = 1>(W, two) second = ReduceMin(top, one) keep = GreaterOrEqual(W, second)
      kept = Where(keep, W, zero) w = Reshape(kept, shape) y = MatMul(x, w) })");
  const auto device = withProcessors(GetParam().open(), 3);
  if (!device->target().warpgroupMma) GTEST_SKIP() << "It has no sparse instruction";
  std::vector<Tensor> inputs = inputsFor(graph);
  inputs[0].set(5, NAN);
  for (const int64_t place : {7 * 1536 + 900, 199 * 1536 + 1, 199 * 1536 + 1535})
    inputs[0].set(place, INFINITY);
  const CheckedRun run =
      runAndCompare(graph, device, inputs, interpret(graph, inputs), {.precision = Float16});
  EXPECT_THAT(run.programs, HasSubstr("sparse"));
  EXPECT_EQ(run.failure, "");
}

TEST_P(HalfPrecision, AnOverflowNamesTheNodeAndTheRemedy) {
  const auto failureOf = [](const char* steps, double size) {
    const Graph graph =
        modelOf(fmt::format("(float[40,64] x, float[64,64] W, float[64,64] V) => (float[] y) "
                            "<float c = {{{}}}> {{ {} }}",
                            size, steps));
    const std::vector<Tensor> inputs = inputsFor(graph);
    return runAndCompare(graph, GetParam().open(), inputs, interpret(graph, inputs),
                         {.precision = Float16})
        .failure;
  };
  for (const char* steps : {"v = Mul(x, c) big = MatMul(v, W) y = Tanh(big)",
                            "big = MatMul(x, W) r = Relu(big) s = Mul(r, c) y = MatMul(s, V)"}) {
    EXPECT_THAT(failureOf(steps, 6e4),
                AllOf(HasSubstr("float16"), HasSubstr("MatMul"), HasSubstr("--wide")))
        << steps;
    EXPECT_EQ(failureOf(steps, 1.5), "") << steps;
  }
}

TEST_P(HalfPrecision, OnlyTheModelsOwnFloat16MayOverflow) {
  const auto graphOf = [](const char* steps) {
    return modelOf(
        fmt::format("(float[40,64] x, float[64,64] W, float[64,64] V) => (float16[] y, float16[] "
                    "z) <float c = {{6e4}}> {{"
                    "a = MatMul(x, W) r = Relu(a) s = Mul(r, c) y = Cast<to = 10>(s) {} z = "
                    "Cast<to = 10>(t) }}",
                    steps));
  };
  const Graph harmless = graphOf("t = MatMul(r, V)"), failing = graphOf("t = MatMul(s, V)");
  EXPECT_NO_THROW(run(harmless, inputsFor(harmless)));
  EXPECT_THAT([&] { run(failing, inputsFor(failing)); },
              ThrowsMessage<Error>(HasSubstr("overflows float16")));
}

TEST_P(Range, AttentionIgnoresTheUnusedKeysOfAFixedCache) {
  const Graph graph = modelOf(
      "(float[1,2,3,16] q, float[1,2,9,16] k, float[1,2,9,16] v, int64[1] used) => (float[] y) { y "
      "= Attention(q, k, v, , , , used) }",
      24);
  std::vector<Tensor> inputs = inputsFor(graph);
  inputs[3].set(0, 5);
  const Tensor clean = interpret(graph, inputs)[0];
  inputs[1].set(5 * 16, NAN);
  EXPECT_EQ(difference(run(graph, inputs)[0], clean, toleranceOf(Float16)), "");
}

TEST_P(HalfPrecision, WeightsThatWouldOverflowStayFloat32) {
  const Graph graph = modelOf(
      "(float[40,64] x, float[64,64] W) => (float[] y) <float c = {1e9}> { w = Mul(W, c) y = "
      "MatMul(x, w) }");
  expectAsInterpreted(graph, inputsFor(graph));
}

TEST_P(HalfPrecision, ManySmallAttentionWeightsCount) {
  // One key has a weight of 1, and 1,023 have 4.5e-5, which is subnormal in Float16.
  std::vector<double> bias(1024, -10), values(1024 * 16, 1);
  bias[0] = 0;
  std::fill_n(values.begin(), 16, 0);
  const double rest = 1023 * std::exp(-10.0);
  EXPECT_THAT(
      resultOf(
          R"((float[4,16] q, float[16,1024] k, float[1024] bias, float[1024,16] v) => (float[] y) {
      s = MatMul(q, k) m = Add(s, bias) w = Softmax(m) y = MatMul(w, v) })",
          {{0}, {0}, bias, values}),
      Each(DoubleNear(rest / (1 + rest), 1e-4)));
}

TEST_P(HalfPrecision, Float8SumsLoseNoBitsWithDepth) {
  // Positive terms, whose truncation errors all add up.
  const Graph graph = modelOf(R"((float[64,16384] x, float[16384,32] W) => (float[] y)
      <float step = {0.01}, float fine = {0.0001}, float8e4m3fn f0 = {0}> {
      a = Abs(x) w = Abs(W) ac = QuantizeLinear(a, step, f0) aq = DequantizeLinear(ac, step, f0)
      wc = QuantizeLinear(w, fine, f0) wq = DequantizeLinear(wc, fine, f0) y = MatMul(aq, wq) })");
  const std::vector<Tensor> inputs = inputsFor(graph);
  const CheckedRun run = runAndCompare(graph, withProcessors(GetParam().open(), 1), inputs,
                                       interpret(graph, inputs), {.precision = Float16});
  EXPECT_EQ(run.failure, "");
}

}  // namespace
}  // namespace smalti::internal::tests
