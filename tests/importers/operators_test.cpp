// What ONNX's own node tests leave out: symbolic sizes, older opsets, functions and edge cases.

#include <gtest/gtest.h>

#include <cmath>

#include "ops/reference/interpreter.h"
#include "tests/importers/support.h"

namespace smalti::internal::importers {
namespace {

/// The model's one input, x, holds 0, 1, 2, ...
struct Case {
  const char* name;
  const char* graph;
  std::vector<int64_t> inputShape, outputShape;
  std::vector<double> expected;
  int opset = 23;
};

// clang-format off
const Case cases[] = {
  {"ReshapeByItsOwnShape", R"((float[a,b] x) => (float y) {
     s = Shape <start = 1> (x)  rest = Constant <value_ints = [-1]> ()  t = Concat <axis = 0> (s, rest)
     r = Reshape(x, t)  y = Transpose(r) })", {2, 3}, {2, 3}, {0, 2, 4, 1, 3, 5}},
  {"ShapeAsOutput", R"((float[a,b] x) => (int64 y) <int64 two = {2}> {
     s = Shape(x)  y = Div(s, two) })", {5, 8}, {2}, {2, 4}},
  {"SizesThroughInt32AndFloats", R"((float[n] x) => (int64 y) <float half = {0.5}, int64 one = {1}> {
     s = Size(x)  i = Cast <to = 6> (s)  f = Cast <to = 1> (i)  h = Mul(f, half)  c = Ceil(h)
     l = Cast <to = 7> (c)  y = Range(one, l, one) })", {7}, {3}, {1, 2, 3}},
  {"ProductOfSizes", R"((float[a,b] x) => (float y) {
     s = Shape(x)  p = ReduceProd(s)  y = Reshape(x, p) })", {2, 2}, {4}, {0, 1, 2, 3}},
  {"SliceBackwards", R"((float[n] x) => (float y)
     <int64[1] s = {-2}, int64[1] e = {-9223372036854775807}, int64[1] a = {0}, int64[1] t = {-2}> {
     y = Slice(x, s, e, a, t) })", {6}, {3}, {4, 2, 0}},
  {"SliceClampsAConstantEnd", R"((float[n] x) => (float y) {
     y = Slice <starts = [1], ends = [77]> (x) })", {3}, {2}, {1, 2}, 9},
  {"GroupNormScalesEachGroupBeforeOpset21", R"((float[1,4,1] x) => (float y)
     <float[2] s = {2, 3}, float[2] b = {10, 20}> {
     y = GroupNormalization <num_groups = 2, epsilon = 0.0> (x, s, b) })", {1, 4, 1}, {1, 4, 1},
     {8, 12, 17, 23}, 18},
  {"GatherConstantNegativeIndices", R"((float[4] x) => (float y) <int64[3] i = {-1, 0, 2}> {
     y = Gather(x, i) })", {4}, {3}, {3, 0, 2}},
  {"GatherWrapsIndicesFromData", R"((int64[n] x) => (float y)
     <float[3] t = {5, 7, 6}, int64 two = {2}> {
     i = Sub(x, two)  y = Gather(t, i) })", {4}, {4}, {7, 6, 5, 7}},
  {"ConcatSkipsAnEmptyOperand", R"((float[n] x) => (float y) <float[0] e = {}, float[1] c = {9}> {
     y = Concat <axis = 0> (x, e, c, x) })", {2}, {5}, {0, 1, 9, 0, 1}},
  {"PadReflectsRepeatedly", R"((float[n] x) => (float y) <int64[2] p = {5, 1}> {
     y = Pad <mode = "reflect"> (x, p) })", {3}, {9}, {1, 0, 1, 2, 1, 0, 1, 2, 1}},
  {"PadOfADivisionDoesNotFault", R"((int32[n] x) => (int32 y)
     <int32 one = {1}, int32 six = {6}, int64[2] p = {1, 0}> {
     d = Add(x, one)  q = Div(six, d)  y = Pad(q, p) })", {2}, {3}, {0, 6, 3}},
  {"AssignToASlice", R"((float[4] x) => (float y) <int64[2,1] i = {-1, 1}, float[2] u = {8, 9}> {
     y = ScatterND(x, i, u) })", {4}, {4}, {0, 9, 2, 8}},
  {"TopKKeepsTiesInOrder", R"((float[n] x) => (int64 y) <float two = {2}, int64[1] k = {3}> {
     m = Mod <fmod = 1> (x, two)  v, y = TopK(m, k) })", {5}, {3}, {1, 3, 0}},
  {"ShortTimeFourierTransformOfRankTwo", R"((float[1,n] x) => (float y)
     <int64 step = {2}, int64 length = {1}> {
     y = STFT(x, step, , length) })", {1, 5}, {1, 3, 1, 2}, {0, 0, 2, 0, 4, 0}},
  {"OldSoftmaxSpansTrailingAxes", R"((float[1,2,2] x) => (float y) <float zero = {0}> {
     z = Mul(x, zero)  y = Softmax(z) })", {1, 2, 2}, {1, 2, 2}, {0.25, 0.25, 0.25, 0.25}, 11},
  {"OldClipAndOmittedInputs", R"((float[n] x) => (float y) { y = Clip <max = 1.0> (x) })",
   {3}, {3}, {0, 1, 1}, 9},
  {"ClipWithoutMinimum", R"((float[n] x) => (float y) <float top = {1}> { y = Clip(x, , top) })",
   {3}, {3}, {0, 1, 1}},
  {"HalfStatisticsDoNotOverflow", R"((float[2] x) => (float16 y) <float big = {60000}> {
     b = Mul(x, big)  h = Cast <to = 10> (b)  s = Cast <to = 10> (x)
     y = LayerNormalization(h, s) })", {2}, {2}, {0, 1}},
  {"IntegerPowerIsExact", R"((int64[n] x) => (int64 y)
     <int64 three = {3}, int64 low = {37}, int64 base = {450283905890997363}> {
     e = Add(x, low)  p = Pow(three, e)  y = Mod(p, base) })", {2}, {2}, {0, 0}},
  {"ConvPadsSymbolicSizesAlike", R"((float[1,1,n] x) => (float y) <float[1,1,3] w = {1, 10, 100}> {
     y = Conv <auto_pad = "SAME_UPPER", strides = [2]> (x, w) })", {1, 1, 4}, {1, 1, 2}, {210, 32}},
  {"ConvTransposeOverlaps", R"((float[1,1,n] x) => (float y) <float[1,1,3] w = {1, 10, 100}> {
     y = ConvTranspose <strides = [2], pads = [1, 0]> (x, w) })",
   {1, 1, 3}, {1, 1, 6}, {0, 1, 10, 102, 20, 200}},
  {"AveragePoolCountsWhatIsInside", R"((float[1,1,n] x) => (float y) {
     y = AveragePool <kernel_shape = [3], strides = [2], pads = [1, 0], ceil_mode = 1> (x) })",
   {1, 1, 5}, {1, 1, 3}, {0.5, 2, 3.5}},
  {"ResizeLinearly", R"((float[n] x) => (float y) <float[1] s = {2}> {
     y = Resize <mode = "linear"> (x, , s) })", {2}, {4}, {0, 0.25, 0.75, 1}},
  {"DeterminantPivots", R"((float[1] x) => (float y)
     <float[3,3] m = {0, 2, 0, 0, 0, 4, 8, 1, 1}> { s = Add(m, x)  y = Det(s) })", {1}, {}, {64}},
  {"SmallFloatsRoundToEvenAndSaturate", R"((float[n] x) => (float y) <float k = {168}> {
     m = Mul(x, k)  e = Cast <to = 17> (m)  t = Transpose(e)  c = CastLike(m, t)
     y = Cast <to = 1> (c) })", {4}, {4}, {0, 160, 320, 448}},
  {"MatMulOverNothing", R"((float[2,0] x) => (float y) <float[0,1] w = {}> { y = MatMul(x, w) })",
   {2, 0}, {2, 1}, {0, 0}},
  {"EinsumOfThree", R"((float[n,n] x) => (float y) {
     y = Einsum <equation = "ii,ij,jk->k"> (x, x, x) })", {2, 2}, {2}, {18, 33}},
  {"IfOnARankTakesItsBranch", R"((float[n] x) => (float y) <int64 one = {1}> {
     s = Shape(x)  r = Size(s)  c = Equal(r, one)
     y = If(c) <then_branch = a () => (float t) { t = Neg(x) },
                else_branch = b () => (float e) { e = NonZero(x) }> })", {2}, {2}, {0, -1}},
  {"FunctionsBindAttributes", R"((float[n] x) => (float y) {
     a = local.Scale(x)  y = local.Scale <by = 5.0> (a) }
     <domain: "local", opset_import: ["": 23]> Scale <by: float = 2.0> (p) => (q) {
     c = Constant <value_float: float = @by> ()  q = Mul(p, c) })", {2}, {2}, {0, 10}},
};
// clang-format on

class Operators : public testing::TestWithParam<Case> {};

TEST_P(Operators, GiveTheExpectedValuesAtSymbolicAndPinnedShapes) {
  const Case& test = GetParam();
  const OnnxModel model = modelOf(test.graph, test.opset);
  Tensor input(model.inputs().at(0).type, test.inputShape);
  for (int64_t i = 0; i < input.elements(); ++i) input.set(i, i);
  Specialisation pinned;
  for (int64_t size : test.inputShape) pinned.shapes["x"].push_back({size, size});
  for (const Specialisation& specialisation : {Specialisation{}, pinned}) {
    const Tensor output = interpret(model.toGraph(specialisation), {input}).at(0);
    ASSERT_EQ(output.shape(), test.outputShape);
    for (int64_t i = 0; i < output.elements(); ++i)
      EXPECT_EQ(output.realAt(i), test.expected.at(i)) << "at " << i;
  }
}

INSTANTIATE_TEST_SUITE_P(, Operators, testing::ValuesIn(cases),
                         [](const auto& info) { return info.param.name; });

TEST(RandomNumbers, HaveTheirMomentsAndDifferBetweenNodes) {
  constexpr int count = 100000;
  const Graph graph = modelOf(R"(() => (float a, float b, float u) {
    a = RandomNormal <shape = [100000], mean = 1.0, scale = 2.0> ()
    b = RandomNormalLike(a)
    u = RandomUniformLike <low = 2.0, high = 8.0> (a) })")
                          .toGraph();
  const std::vector<Tensor> drawn = interpret(graph, {Tensor(ElementType::UInt64, {2})});
  const double means[] = {1, 0, 5}, deviations[] = {2, 1, std::sqrt(3)};
  const auto standard = [&](int k, int i) {
    return (drawn[k].realAt(i) - means[k]) / deviations[k];
  };
  for (int k = 0; k < 3; ++k) {
    double sum = 0, squares = 0, withNeighbour = 0, withOther = 0;
    for (int i = 0; i < count; ++i) {
      sum += standard(k, i);
      squares += standard(k, i) * standard(k, i);
      withNeighbour += standard(k, i) * standard(k, (i + 1) % count);
      withOther += standard(k, i) * standard((k + 1) % 3, i);
    }
    // Each mean has a standard error of at most 0.0045.
    for (double total : {sum, squares - count, withNeighbour, withOther})
      EXPECT_NEAR(total / count, 0, 0.02) << k;
  }
}

TEST(FourierTransform, LeavesAPhaseWhereTheNyquistBinCancels) {
  const Graph graph = modelOf(R"((float[1,4,1] x) => (float y) <int64 zero = {0}, int64 one = {1}> {
      s = DFT <onesided = 1> (x)  real = Gather <axis = 2> (s, zero)  imaginary = Gather <axis = 2> (s, one)
      slope = Div(imaginary, real)  y = Atan(slope) })")
                          .toGraph();
  Tensor input(ElementType::Float32, {1, 4, 1});
  for (int i = 0; i < 4; ++i) input.set(i, i < 2 ? 3 : 1);
  const Tensor phases = interpret(graph, {input})[0];
  EXPECT_EQ(phases.realAt(0), 0);
  EXPECT_NEAR(phases.realAt(1), -std::atan(1), 1e-6);
  EXPECT_TRUE(std::isfinite(phases.realAt(2)));
}

TEST(ScalarFunctions, KeepTheirRelativeAccuracyAtEveryScale) {
  const std::pair<const char*, double (*)(double)> functions[] = {
      {"Atan", std::atan},
      {"Asin", std::asin},
      {"Acos", std::acos},
      {"Sinh", std::sinh},
      {"Cosh", std::cosh},
      {"Asinh", std::asinh},
      {"Acosh", std::acosh},
      {"Atanh", std::atanh},
      {"Softplus", [](double x) { return x > 50 ? x : std::log1p(std::exp(x)); }}};
  Tensor input(ElementType::Float32, {600});
  for (int i = 0; i < 600; ++i) input.set(i, std::pow(1.25, i / 2 - 150) * (i % 2 ? 1 : -1));
  for (const auto& [name, function] : functions) {
    const Graph graph =
        modelOf(fmt::format("(float[n] x) => (float y) {{ y = {}(x) }}", name)).toGraph();
    const Tensor output = interpret(graph, {input})[0];
    for (int i = 0; i < 600; ++i) {
      const float expected = static_cast<float>(function(input.realAt(i)));
      const double actual = output.realAt(i);
      EXPECT_TRUE(actual == expected || (std::isnan(actual) && std::isnan(expected)) ||
                  std::abs(actual / expected - 1) < 1e-6)
          << name << " of " << input.realAt(i) << " is " << actual << ", not " << expected;
    }
  }
}

}  // namespace
}  // namespace smalti::internal::importers
