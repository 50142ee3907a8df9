// One value has one rounding, and no speed trick changes an exact decision.

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "codegen/backends/gpu/fast_math.h"
#include "engine/compiler/fusion/lower_graph.h"
#include "ops/support/error.h"
#include "tests/engine/numerics/machines.h"

namespace smalti::internal::tests {
namespace {

using enum ElementType;
using namespace testing;

class Rounding : public OnMachine {};
INSTANTIATE_TEST_SUITE_P(Numerics, Rounding, ValuesIn(everyMachine()), OnMachine::nameOf);

std::vector<double> multiplesOf(double step, int count) {
  std::vector<double> multiples(count);
  for (int next = 0; next < count; ++next) multiples[next] = step * next;
  return multiples;
}

TEST_P(Rounding, SoftmaxOfAProductStaysWithinOne) {
  EXPECT_THAT(
      resultOf("(float[1,3] x) => (float[] y) <float c = {1e10}> { m = Mul(x, c) y = Softmax(m) }",
               {{0.1, 0.2, 0.3}}),
      ElementsAre(0, 0, 1));
}

TEST_P(Rounding, EveryReaderSeesTheSameValue) {
  for (const char* type : {"float", "float16", "bfloat16", "double"}) {
    for (const char* value :
         {"m = Mul(x, c)", "m = Mul(x, z)", "p = Mul(x, z) m = Add(p, c)",
          "p = Mul(x, c) q = Mul(z, c) m = Add(p, q)", "p = Exp(x) m = Mul(p, c)"}) {
      const std::string model = fmt::format(
          "({0}[9,70] x, {0}[9,70] z) => ({0}[] y, {0}[] least) <float wide = {{1.3}}, int64[1] "
          "last = {{1}}> {{"
          "c = CastLike(wide, x) {1} least = ReduceMin(m, last) gap = Sub(m, least) y = "
          "ReduceMin(gap, last) }}",
          type, value);
      EXPECT_THAT(resultOf(model, {}), Each(0)) << model;
    }
  }
}

TEST_P(Rounding, EqualProductsCancel) {
  EXPECT_THAT(
      resultOf(
          "(float[40] x, float[40] z) => (float[] y) { p = Mul(x, x) q = Mul(z, z) y = Sub(p, q) }",
          {multiplesOf(0.1, 40), multiplesOf(0.1, 40)}),
      Each(0));
}

TEST_P(Rounding, AVarianceOfEqualNumbersIsNotNegative) {
  EXPECT_THAT(
      resultOf(
          R"((float[64,1] x) => (float[] y) <int64[2] shape = {64, 8}, int64[1] last = {1}, float tiny = {1e-5}> {
      third = Sqrt(x) rows = Expand(third, shape) squares = Mul(rows, rows) second = ReduceMax(squares, last)
      mean = ReduceMax(rows, last) square = Mul(mean, mean) variance = Sub(second, square) guarded = Add(variance, tiny)
      y = Sqrt(guarded) })",
          {multiplesOf(997, 64)}),
      Each(DoubleNear(std::sqrt(1e-5), 1e-8)));
}

TEST_P(Rounding, AScaledMaximumCancelsItself) {
  EXPECT_THAT(resultOf(R"((float[9,70] x) => (float[] y) <float c = {1.1e10}, int64[1] last = {1}> {
      peak = ReduceMax(x, last) a = Mul(x, c) b = Mul(peak, c) gap = Sub(a, b) e = Exp(gap) y = ReduceMax(e, last) })",
                       {}),
              Each(1));
}

TEST_P(Rounding, AMaskedLearnedTermLeavesAQuotientExact) {
  EXPECT_EQ(resultOf(R"((float[6,8] x, float[6,8] mask, float[8,8] W) => (float[] y)
      <float c = {41}, float[8] ones = {1,1,1,1,1,1,1,1}> {
      square = Mul(W, ones) identity = EyeLike(square) same = MatMul(x, identity) q = Div(same, c)
      learned = MatMul(x, W) masked = Mul(learned, mask) s = Add(q, masked) y = Floor(s) })",
                     {multiplesOf(41, 48), {0}}),
            multiplesOf(1, 48));
}

TEST_P(Rounding, AttentionOfHugeScoresPicksOneKey) {
  if (GetParam().precision != Float32 || GetParam().name.ends_with("tf32"))
    GTEST_SKIP() << "Rounded scores may tie";
  const Graph graph =
      modelOf(R"((float[20,16] q, float[16,70] k, float[70,16] v) => (float[] y) <float c = {1e8}> {
      s = MatMul(q, k) hot = Mul(s, c) w = Softmax(hot) y = MatMul(w, v) })");
  EXPECT_THAT(expectAsInterpreted(graph, inputsFor(graph)), HasSubstr("attention"));
}

TEST_P(Rounding, TopKFilterKeepsItsBest) {
  EXPECT_THAT(
      resultOf(
          R"((float16[1,4] x) => (float16[] p) <float t32 = {1.3}, float out32 = {-inf}, int64[1] k = {1}> {
      t = Cast<to = 10>(t32) out = Cast<to = 10>(out32) scaled = Mul(x, t) best, at = TopK(scaled, k)
      drop = Less(scaled, best) kept = Where(drop, out, scaled) p = Softmax(kept) })",
          {{1, 2, 5, 3}}),
      ElementsAre(0, 0, 1, 0));
}

TEST_P(Rounding, LearnedLogitsEqualTheirOwnMaximum) {
  EXPECT_THAT(
      resultOf(
          R"((float[9,32] x, float[32,40] W) => (bool[] y) <float t = {1.3}, int64[1] k = {1}> {
      logits = MatMul(x, W) bent = Tanh(logits) scaled = Mul(bent, t) best, at = TopK(scaled, k)
      same = Equal(scaled, best) y = ReduceMax(same, k) })",
          {}),
      Each(1));
}

TEST_P(Rounding, Float16IsRoundedBeforeADecision) {
  // 2047.5 is a tie, which goes to 2048.
  EXPECT_THAT(
      resultOf("(float16[1] x, float16[1] z) => (float16[] y) { s = Add(x, z) y = Floor(s) }",
               {{2047}, {0.5}}),
      ElementsAre(2048));
}

TEST_P(Rounding, AFoldedConstantIsRoundedForEveryReader) {
  // The quotient is 1.33 times the least Float16, and is stored as that least one.
  EXPECT_THAT(resultOf(R"((float16[2] x) => (float16[] y, float16[] z)
      <float[2] f = {2.384185791015625e-7, 2.384185791015625e-7}, float g = {3}> {
      a = Cast<to = 10>(f) three = Cast<to = 10>(g) q = Div(a, three) r = Div(q, a)
      y = Add(x, r) z = Add(x, q) })",
                       {{0}}),
              Each(0.25));
}

TEST_P(Rounding, ARowsSumIsRoundedForTheGemmThatTakesIt) {
  // The sum is 2049, and 2048 in Float16.
  std::vector<double> row(64, 32);
  row[0] = 33;
  EXPECT_THAT(resultOf(R"((float16[8,64] x, float16[64,32] w) => (bool[] y) <int64[1] last = {1}> {
      s = ReduceSum(x, last) p = MatMul(x, w) y = Equal(p, s) })",
                       {row, {1}}),
              Each(1));
}

TEST_P(Rounding, APoolingSumsWhatIsStored) {
  // Each result is 2049 or -2048 before it is rounded, so only the rounded ones cancel.
  EXPECT_THAT(resultOf(R"((float16[1,2,2,2] x) => (float16[] y, float16[] c)
      <float[2,1,1,2] f = {1, 1, 1, 1}> { w = Cast<to = 10>(f) c = Conv<group = 2>(x, w)
      y = GlobalAveragePool(c) })",
                       {{2048, 1, -2048, 0}}),
              Each(0));
}

TEST_P(Rounding, WholeQuotientsStayWhole) {
  for (const char* step : {"y = Floor(q)", "p = Add(q, one) f = Floor(p) y = Sub(f, one)",
                           "i = Cast<to = 6>(q) y = Cast<to = 1>(i)"}) {
    const std::string model = fmt::format(R"((float[24,2] x) => (float16[] half)
        <float[2,2] w = {{1, 0, 0, 1}}, float c = {{41}}, float one = {{1}}> {{
        a = MatMul(x, w) q = Div(a, c) {} half = Cast<to = 10>(y) }})",
                                          step);
    EXPECT_EQ(resultOf(model, {multiplesOf(41, 48)}), multiplesOf(1, 48)) << step;
  }
}

TEST_P(Rounding, ADivisorThatCancelsIsZero) {
  EXPECT_THAT(
      resultOf(
          R"((float[2,2] x) => (float[] y) <float[2,2] w = {1, 0, 0, 1}, float c = {41}, float one = {1}> {
      a = MatMul(x, w) q = Div(a, c) d = Sub(q, one) y = Reciprocal(d) })",
          {{41}}),
      Each(INFINITY));
}

TEST_P(Rounding, AProductIsRoundedBeforeASumThatDecides) {
  // 10 * 0.7f rounds up to 7.
  EXPECT_THAT(resultOf(R"((float[8] x) => (float[] y) <float c = {0.7}, float seven = {7}> {
      p = Mul(x, c) d = Sub(p, seven) y = Floor(d) })",
                       {{10}}),
              Each(0));
}

TEST_P(Rounding, EqualRowsOfAnOddLengthHaveEqualSums) {
  std::vector<double> row(1001);
  for (size_t k = 0; k < row.size(); ++k) row[k] = std::sin(k);
  const std::vector<double> sums = resultOf(
      "(float[8,1001] x) => (float[] y) <int64[1] last = {1}> { y = ReduceSum(x, last) }", {row});
  EXPECT_EQ(sums, std::vector(8, sums[0]));
}

TEST_P(Rounding, ASumOfAMaskIsExact) {
  std::vector<double> mask(256, 1);
  for (int line = 3; line < 12; ++line) std::fill_n(mask.begin() + line * 16 + 5, 9, 0);
  const std::vector<double> holes = resultOf(R"((float[1,16,16,16] m) => (bool[] holes)
      <int64[4] shape = {16, 16, 3, 3}, float zero = {0}> {
      ones = ConstantOfShape<value = float[1] {1}>(shape) s = Conv<pads = [1, 1, 1, 1]>(m, ones)
      holes = Equal(s, zero) })",
                                             {mask});
  EXPECT_EQ(std::reduce(holes.begin(), holes.end()), 16 * 7 * 7);
}

TEST_P(Rounding, AFourierBasisIsNeverNarrowed) {
  const Graph graph = modelOf("(float[3,96,1] x) => (float[] y) { y = DFT(x) }");
  const std::vector<Tensor> inputs = inputsFor(graph);
  EXPECT_EQ(difference(run(graph, inputs)[0], interpret(graph, inputs)[0], toleranceOf(Float32)),
            "");
}

TEST(LearnedWeights, KeepEverySpeedTrickBeforeADecision) {
  const engine::FusedModel model = engine::lowerGraph(
      modelOf(
          R"((float[1,16,8,8] x, float[16,16,3,3] W) => (uint8[] y) <float c = {41}, float step = {0.03}> {
        s = Conv(x, W) d = Div(s, c) r = Relu(d) y = QuantizeLinear(r, step) })"),
      codegen::hostTarget(1), Float32);
  for (const codegen::Kernel& kernel : model.kernels) {
    EXPECT_FALSE(kernel.mainStage().numerics.exact);
    for (const codegen::Output& output : kernel.mainStage().outputs)
      EXPECT_THAT(toString(output.value),
                  AllOf(Not(HasSubstr("exact")), Not(HasSubstr("f/")), Not(HasSubstr(")/"))));
  }
}

TEST(LearnedWeights, AreKnownByTheirLastBitInFloat16) {
  const engine::FusedModel model = engine::lowerGraph(
      modelOf(R"((float16[4,64] x, float16[64] Scale) => (float16[] y) <float wide = {41}> {
        c = CastLike(wide, x) s = MatMul(x, Scale) d = Div(s, c) y = Floor(d) })"),
      codegen::hostTarget(1), Float32);
  EXPECT_THAT(toString(model.kernels.at(0).mainStage().outputs.at(0).value),
              Not(HasSubstr("exact")));
}

TEST(Attention, StaysFusedBeforeADecision) {
  const engine::FusedModel model = engine::lowerGraph(
      modelOf("(float[20,16] q, float[16,70] k, float[70,16] v) => (int64[] y) { s = MatMul(q, k) "
              "w = Softmax(s) o = MatMul(w, v) y = ArgMax(o) }"),
      codegen::hostTarget(1), Float32);
  EXPECT_TRUE(std::ranges::any_of(model.kernels, [](const codegen::Kernel& kernel) {
    return std::holds_alternative<ops::Attention>(kernel.mainStage().anchor);
  }));
}

TEST(InexactDivision, IsRefinedToWholeQuotientsAndRoots) {
  const Expr i = axis(0, 2000), j = axis(1, 300);
  const Expr whole = cast(i, Float32), divisor = cast(j + 1, Float32);
  for (const double error : {-0x1p-22, 0.0, 0x1p-22}) {
    const Expr estimate = whole * (1 + error);
    const Expr right = equal(codegen::refinedQuotient(whole * divisor, divisor, estimate), whole) &
                       equal(codegen::refinedRoot(whole * whole, estimate), whole);
    EXPECT_EQ(std::ranges::min(tabulate(Bool, {i, j}, right, {}).as<uint8_t>()), 1) << error;
  }
}

}  // namespace
}  // namespace smalti::internal::tests
