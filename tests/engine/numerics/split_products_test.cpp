// Float32 GEMMs and attention on tensor cores are as accurate as multiply-adds, whatever their
// operands.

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

/// Those of split products, and those of multiply-adds.
class Errors {
 public:
  /// Where multiply-adds give no finite number, the result must be theirs.
  void add(float split, float added, double exact, double magnitudes) {
    if (!std::isfinite(added) || !std::isfinite(split)) {
      if (!testing::Value(split, NanSensitiveFloatEq(added))) ++differences_;
      return;
    }
    for (const int side : {0, 1}) {
      const double error = std::abs((side == 0 ? split : added) - exact) / (magnitudes + 0x1p-126);
      worst_[side] = std::max(worst_[side], error);
      squares_[side] += error * error;
    }
  }

  void expectAlike(int64_t depth) const {
    EXPECT_EQ(differences_, 0) << "K = " << depth;
    EXPECT_LE(worst_[0], 1.5 * worst_[1]) << "K = " << depth;
    EXPECT_LE(std::sqrt(squares_[0]), 1.5 * std::sqrt(squares_[1])) << "K = " << depth;
  }

 private:
  int differences_ = 0;
  std::array<double, 2> worst_{}, squares_{};
};

class SplitProducts : public OnMachine {
 protected:
  static constexpr int64_t columns = 64;

  struct Product {
    Tensor left, weights, result;
    int64_t rows, depth;
  };

  /// With the first candidate of each kernel that splits its products, or that does not, however
  /// small it is.
  static Tensor runForced(const Graph& graph, const std::vector<Tensor>& inputs, bool split) {
    const auto device = GetParam().open();
    bool splits = false;
    engine::Settings settings;
    settings.choose = [&](const codegen::Kernel& kernel, size_t) -> size_t {
      const codegen::Candidates all = codegen::candidates(kernel, device->target(), {});
      const auto found = std::ranges::find(all, split, [](const codegen::Candidate& each) {
        return each().config.split != codegen::Split::None;
      });
      splits |= split && found != all.end();
      return found == all.end() ? 0 : found - all.begin();
    };
    Tensor result = engine::runGraph(graph, device, inputs, settings)[0];
    EXPECT_EQ(splits, split);
    return result;
  }

  /// Its K is the dimension that is `stride` elements apart.
  static Tensor filled(std::vector<int64_t> shape, int64_t depth, int64_t stride, Element element,
                       std::mt19937& random) {
    Tensor tensor(Float32, std::move(shape));
    for (int64_t next = 0; next < tensor.elements(); ++next) {
      const float normal = std::normal_distribution<float>()(random);
      tensor.as<float>()[next] =
          element(next / stride % depth, normal, std::uniform_real_distribution<float>()(random));
    }
    return tensor;
  }

  static Product multiply(int64_t rows, int64_t depth, Element ofLeft, Element ofWeights,
                          bool constant = true) {
    std::mt19937 random(depth);
    Product it{filled({rows, depth}, depth, 1, ofLeft, random),
               filled({depth, columns}, depth, columns, ofWeights, random),
               {},
               rows,
               depth};
    GraphBuilder builder;
    const Array left = builder.input("x", Float32, {rows, depth});
    builder.output("y", matmul(left, constant ? builder.constant(it.weights)
                                              : builder.input("w", Float32, {depth, columns})));
    std::vector<Tensor> inputs = {it.left, it.weights};
    inputs.resize(constant ? 1 : 2);
    it.result = runForced(builder.finish(), inputs, true);
    return it;
  }

  /// Errors are relative to the sum of the terms' magnitudes.
  static void expectAsAccurateAsMultiplyAdds(const Product& it) {
    Errors errors;
    for (int64_t place = 0; place < it.result.elements(); ++place) {
      double exact = 0, magnitudes = 0;
      float added = 0;
      for (int64_t k = 0; k < it.depth; ++k) {
        const float x = it.left.as<float>()[place / columns * it.depth + k],
                    w = it.weights.as<float>()[k * columns + place % columns];
        exact += double{x} * w;
        magnitudes += std::abs(double{x} * w);
        added = std::fma(x, w, added);
      }
      errors.add(it.result.as<float>()[place], added, exact, magnitudes);
    }
    errors.expectAlike(it.depth);
  }

  static void check(Element ofLeft, Element ofWeights) {
    for (const int64_t depth : {48, 100, 256, 300, 4096}) {
      expectAsAccurateAsMultiplyAdds(multiply(64, depth, ofLeft, ofWeights));
      if (depth < 4096)
        expectAsAccurateAsMultiplyAdds(multiply(64, depth, ofLeft, ofWeights, false));
    }
  }

  /// Errors are relative to the weighted sum of the values' magnitudes.
  static void checkAttention(int64_t head, Element ofQueries, Element ofKeys, Element ofValues) {
    constexpr int64_t queries = 64, keys = 200;
    std::mt19937 random(head);
    const std::vector<Tensor> inputs = {filled({1, 1, queries, head}, head, 1, ofQueries, random),
                                        filled({1, 1, keys, head}, head, 1, ofKeys, random),
                                        filled({1, 1, keys, head}, keys, head, ofValues, random)};
    const Graph graph = modelOf(fmt::format(
        "(float[1,1,{0},{2}] q, float[1,1,{1},{2}] k, float[1,1,{1},{2}] v) => (float[] y) "
        "{{ t = Transpose<perm = [0,1,3,2]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v) }}",
        queries, keys, head));
    Errors errors;
    const std::array results{runForced(graph, inputs, true), runForced(graph, inputs, false)};
    for (int64_t query = 0; query < queries; ++query) {
      std::vector<double> scores(keys);
      for (int64_t next = 0; next < keys * head; ++next)
        scores[next / head] +=
            inputs[0].realAt(query * head + next % head) * inputs[1].realAt(next);
      const double largest = std::ranges::max(scores);
      for (int64_t feature = 0; feature < head; ++feature) {
        double total = 0, mixed = 0, magnitudes = 0;
        for (int64_t key = 0; key < keys; ++key) {
          const double weight = std::exp(scores[key] - largest);
          const double term = weight * inputs[2].realAt(key * head + feature);
          total += weight;
          mixed += term;
          magnitudes += std::abs(term);
        }
        const int64_t place = query * head + feature;
        errors.add(results[0].as<float>()[place], results[1].as<float>()[place], mixed / total,
                   magnitudes / total);
      }
    }
    errors.expectAlike(head);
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

/// Or the loss would add up over the layers of a network.
TEST_P(SplitProducts, AreNoSmallerOnAverage) {
  for (const int64_t depth : {64, 512}) {
    const Product it =
        multiply(256, depth, [](int64_t, float x, float) { return std::max(x, 0.0F); }, normal);
    double lost = 0, squares = 0;
    for (int64_t place = 0; place < it.result.elements(); ++place) {
      double exact = 0;
      for (int64_t k = 0; k < depth; ++k)
        exact += it.left.realAt(place / columns * depth + k) *
                 it.weights.realAt(k * columns + place % columns);
      lost += (exact - it.result.realAt(place)) * exact;
      squares += exact * exact;
    }
    EXPECT_NEAR(lost / squares, 0, 1.5e-8) << "K = " << depth;
  }
}

TEST_P(SplitProducts, OfSmallIntegersAreExact) {
  const Element whole = [](int64_t, float x, float) { return std::round(x * 20); };
  for (const int64_t depth : {64, 512}) {
    const Product it = multiply(64, depth, whole, whole);
    EXPECT_THAT(it.result.as<float>(), Each(Truly([](float x) { return x == std::round(x); })));
  }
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

float tiny(int64_t, float x, float) { return std::ldexp(x, -128); }
float vast(int64_t, float x, float) { return std::ldexp(x, 125); }
float spread(int64_t, float x, float u) { return std::ldexp(x, -static_cast<int>(u * 24)); }
/// A key with one has a score of minus infinity, and no weight.
float sometimesLowest(int64_t k, float x, float u) { return k == 3 && u < 0.1F ? -INFINITY : x; }

TEST_P(SplitProducts, InAttention) {
  for (const int64_t head : {16, 40, 64, 128}) {
    checkAttention(head, normal, normal, normal);
    checkAttention(head, small, normal, positive);
    checkAttention(head, spread, spread, scattered);
  }
}

TEST_P(SplitProducts, InAttentionAtTheEndsOfTheRange) {
  checkAttention(32, tiny, vast, subnormal);
  checkAttention(32, normal, normal, huge);
  checkAttention(32, positive, sometimesLowest, normal);
  checkAttention(32, small, normal, spoilt);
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
  EXPECT_THAT(expectAsInterpreted(graph, inputsFor(graph)),
              Not(AnyOf(HasSubstr("3xtf32"), HasSubstr("6xbf16"))));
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
