// Float32 GEMMs on tensor cores are as accurate as multiply-adds, whatever their operands.

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "codegen/templates/generate.h"
#include "ops/library/operators.h"
#include "tests/engine/numerics/machines.h"

namespace smalti::internal::tests {
namespace {

using enum ElementType;
using namespace testing;

std::vector<Machine> splittingMachines() {
  std::vector<Machine> all = gpusAt(Float32);
  std::erase_if(all, [](const Machine& it) { return it.name.starts_with("gfx"); });
  return all;
}

/// Element `k` of a row of the left operand, or of a column of the weights, given a normal number
/// and one that is uniform in [0, 1).
using Element = float (*)(int64_t k, float normal, float uniform);

class SplitProducts : public OnMachine {
 protected:
  static constexpr int64_t columns = 64;

  struct Product {
    Tensor left, weights, result;
    int64_t rows, depth;
  };

  /// It takes the first candidate that splits, however small the GEMM is.
  static Product multiply(int64_t rows, int64_t depth, Element ofLeft, Element ofWeights) {
    std::mt19937 random(depth);
    const auto fill = [&](std::vector<int64_t> shape, int64_t stride, Element element) {
      Tensor tensor(Float32, std::move(shape));
      for (int64_t next = 0; next < tensor.elements(); ++next) {
        const float normal = std::normal_distribution<float>()(random);
        tensor.as<float>()[next] =
            element(next / stride % depth, normal, std::uniform_real_distribution<float>()(random));
      }
      return tensor;
    };
    Product it{fill({rows, depth}, 1, ofLeft),
               fill({depth, columns}, columns, ofWeights),
               {},
               rows,
               depth};
    GraphBuilder builder;
    builder.output(
        "y", matmul(builder.input("x", Float32, {rows, depth}), builder.constant(it.weights)));
    const Graph graph = builder.finish();
    const auto device = GetParam().open();
    bool splits = false;
    engine::Settings settings;
    settings.choose = [&](const codegen::Kernel& kernel, size_t) -> size_t {
      const codegen::Candidates all = codegen::candidates(kernel, device->target(), {});
      const auto found = std::ranges::find_if(
          all, [](const codegen::Candidate& each) { return each().config.splitsProducts; });
      splits |= found != all.end();
      return found == all.end() ? 0 : found - all.begin();
    };
    it.result = engine::runGraph(graph, device, {it.left}, settings)[0];
    EXPECT_TRUE(splits);
    return it;
  }

  /// Errors are relative to the sum of the terms' magnitudes. Where multiply-adds in order give no
  /// finite number, the result must be theirs.
  static void expectAsAccurateAsMultiplyAdds(const Product& it) {
    std::array<double, 2> worst{}, squares{};
    for (int64_t place = 0; place < it.result.elements(); ++place) {
      double exact = 0, magnitudes = 0x1p-126;
      float added = 0;
      for (int64_t k = 0; k < it.depth; ++k) {
        const float x = it.left.as<float>()[place / columns * it.depth + k],
                    w = it.weights.as<float>()[k * columns + place % columns];
        exact += double{x} * w;
        magnitudes += std::abs(double{x} * w);
        added = std::fma(x, w, added);
      }
      const std::array results{it.result.as<float>()[place], added};
      if (!std::isfinite(added)) {
        ASSERT_THAT(results[0], NanSensitiveFloatEq(added)) << place;
        continue;
      }
      ASSERT_TRUE(std::isfinite(results[0])) << place;
      for (const int side : {0, 1}) {
        const double error = std::abs(results[side] - exact) / magnitudes;
        worst[side] = std::max(worst[side], error);
        squares[side] += error * error;
      }
    }
    EXPECT_LE(worst[0], 1.5 * worst[1]) << "K = " << it.depth;
    EXPECT_LE(std::sqrt(squares[0]), 1.5 * std::sqrt(squares[1])) << "K = " << it.depth;
  }

  static void check(Element ofLeft, Element ofWeights) {
    for (const int64_t depth : {256, 300, 4096})
      expectAsAccurateAsMultiplyAdds(multiply(64, depth, ofLeft, ofWeights));
  }
};
INSTANTIATE_TEST_SUITE_P(Numerics, SplitProducts, ValuesIn(splittingMachines()), OnMachine::nameOf);

float normal(int64_t, float x, float) { return x; }
float positive(int64_t, float, float u) { return u + 0.5F; }
float scattered(int64_t, float x, float u) { return std::ldexp(x, static_cast<int>(u * 80) - 40); }
float subnormal(int64_t, float x, float u) { return std::ldexp(x, static_cast<int>(u * 20) - 148); }
float large(int64_t, float x, float) { return std::ldexp(x, 70); }
float huge(int64_t, float x, float) { return std::copysign(3e38F, x) + x * 1e36F; }
float thousands(int64_t, float x, float) { return std::ldexp(x, 11); }
float small(int64_t, float x, float) { return std::ldexp(x, -20); }
float spoilt(int64_t k, float x, float u) {
  if (k % 50 > 0 || k > 100 || u > 0.2F) return u > 0.9F ? 0 : x;
  return u < 0.05F ? NAN : std::copysign(INFINITY, x);
}

TEST_P(SplitProducts, OfNormalNumbers) { check(normal, normal); }

TEST_P(SplitProducts, OfPositiveNumbersWhoseSumsTruncationWouldBias) {
  check(positive, positive);
  expectAsAccurateAsMultiplyAdds(multiply(16, 65536, positive, positive));
}

TEST_P(SplitProducts, OfVeryDifferentMagnitudes) {
  check(scattered, scattered);
  check(scattered, normal);
}

TEST_P(SplitProducts, OfSubnormals) {
  check(subnormal, large);
  check(large, subnormal);
  check(subnormal, normal);
}

TEST_P(SplitProducts, NearOverflow) {
  check(huge, small);
  check(small, huge);
  check(large, thousands);  // The pieces are finite, but their scaled sums are not
}

TEST_P(SplitProducts, OfInfinitiesAndNaNs) {
  check(spoilt, normal);
  check(normal, spoilt);
}

TEST_P(SplitProducts, AreNotUsedForExactValues) {
  const auto programsOf = [](std::string_view last) {
    const Graph graph = modelOf(
        fmt::format("(float[512,256] x, float[256,256] W) => (float[] y) {{ identity = EyeLike(W) "
                    "same = MatMul(x, identity) y = {}(same) }}",
                    last));
    return expectAsInterpreted(graph, inputsFor(graph));
  };
  EXPECT_THAT(programsOf("Relu"), HasSubstr("3xtf32"));
  EXPECT_THAT(programsOf("Floor"), Not(HasSubstr("3xtf32")));
}

TEST_P(SplitProducts, AreNotUsedForTheShortSumsOfMergedGroups) {
  const Graph graph = modelOf(R"((float[1,64,14,14] x, float[1024,1,3,3] W) => (float[] y) {
      r = Relu(x) y = Conv<group = 64, pads = [1,1,1,1]>(r, W) })");
  EXPECT_THAT(expectAsInterpreted(graph, inputsFor(graph)), Not(HasSubstr("3xtf32")));
}

TEST_P(SplitProducts, DivideAsTheOtherKernelsDo) {
  const Graph graph = modelOf(R"((float[512,256] x, float[512,256] a, float[512,256] b,
      float[256,256] W) => (float[] y) { p = MatMul(x, W) q = Sub(a, p) y = Div(q, b) })");
  const std::vector<float> numbers{0,      -0.0F,  1,     3,      -7.1F,  41,       1e-44F,
                                   1e-39F, 2e-38F, 1e-9F, 1.3e9F, -2e38F, INFINITY, NAN};
  std::vector<Tensor> inputs = inputsFor(graph);
  for (size_t next = 0; next < inputs[0].elements(); ++next) {
    inputs[0].as<float>()[next] = 0;
    inputs[1].as<float>()[next] = numbers[next % numbers.size()];
    inputs[2].as<float>()[next] = numbers[next / numbers.size() % numbers.size()];
  }
  ASSERT_THAT(expectAsInterpreted(graph, inputsFor(graph)), HasSubstr("3xtf32"));
  const Tensor result = run(graph, inputs)[0];
  for (size_t next = 0; next < numbers.size() * numbers.size(); ++next) {
    const float a = inputs[1].as<float>()[next], b = inputs[2].as<float>()[next];
    const float found = result.as<float>()[next], expected = a / b;
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(found)
                                     : std::nextafter(found, expected) == expected)
        << a << " / " << b << " gave " << found;
  }
}

}  // namespace
}  // namespace smalti::internal::tests
