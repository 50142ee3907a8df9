// Random operators, on the best device that there is.

#include <smalti/tools.h>

#include <cmath>
#include <set>

#include "small_models.h"

namespace smalti {
namespace {

using Numbers = std::vector<double>;

Numbers numbersOf(const Tensor& tensor) {
  Numbers numbers(tensor.elements());
  for (int64_t i = 0; i < tensor.elements(); ++i) numbers[i] = tensor.at(i);
  return numbers;
}

Tensor count(int64_t value) {
  Tensor tensor(ElementType::Int64, {});
  tensor.as<int64_t>()[0] = value;
  return tensor;
}

size_t distinct(const Numbers& numbers) { return std::set(numbers.begin(), numbers.end()).size(); }

class Random : public testing::Test {
 protected:
  Model load(const std::string& text) { return Model::load(file.write(text)); }

  /// The first output of three runs in a new session, end to end.
  static Numbers draw(const Model& model, const std::vector<Tensor>& inputs = {}) {
    Session session(model);
    Numbers all;
    for (int run = 0; run < 3; ++run) {
      const Numbers numbers = numbersOf(session.run(inputs).at(0));
      all.insert(all.end(), numbers.begin(), numbers.end());
    }
    return all;
  }

  ModelFile file;
};

TEST_F(Random, WithoutASeedEveryNodeRunAndSessionDiffers) {
  const Model model = load(R"(() => (double[8] y) {
    a = RandomUniform<shape = [4], dtype = 11>()
    b = RandomUniform<shape = [4], dtype = 11>()
    y = Concat<axis = 0>(a, b) })");
  EXPECT_TRUE(model.inputs().empty());
  EXPECT_EQ(model.outputs().size(), 1);
  EXPECT_EQ(distinct(draw(model)), 24);
  EXPECT_NE(draw(model), draw(model));
  EXPECT_LE(compareWithReference(file.path(), {}, {}, 1e-6).errors.at(0), 1e-6);
}

TEST_F(Random, ASeedFixesEachSessionsSequence) {
  const auto seeded = [&](const std::string& seed) {
    return draw(
        load("() => (float[4] y) { y = RandomNormal<shape = [4], seed = " + seed + ">() }"));
  };
  const Numbers first = seeded("1.0");
  EXPECT_EQ(distinct(first), 12);
  EXPECT_EQ(seeded("1.0"), first);
  EXPECT_NE(seeded("2.0"), first);
}

TEST_F(Random, SubmittedRunsContinueTheSequence) {
  const Model model = load("() => (float[4] y) { y = RandomUniform<shape = [4], seed = 1.0>() }");
  Session session(model);
  std::vector<Tensor> outputs;
  for (int run = 0; run < 3; ++run)
    session.submit({}, {outputs.emplace_back(ElementType::Float32, Shape{4})});
  session.finish();
  Numbers all;
  for (const Tensor& output : outputs) {
    for (const double number : numbersOf(output)) all.push_back(number);
  }
  EXPECT_EQ(all, draw(model));
}

TEST_F(Random, EachTripOfALoopDrawsAfreshWhetherOrNotItIsUnrolled) {
  const std::string loop = R"(y = Loop(trips, "") <body = g (int64 i, bool go)
      => (bool go, double[2] r) { r = RandomUniform<shape = [2], dtype = 11, seed = 3.0>() }> })";
  const Model model = load("(int64 trips) => (double[n,2] y) { " + loop);
  const Numbers looped = draw(model, {count(4)});
  EXPECT_EQ(distinct(looped), 24);
  EXPECT_TRUE(draw(model, {count(0)}).empty());
  EXPECT_LE(compareWithReference(file.path(), {}, {count(4)}, 1e-6).errors.at(0), 1e-6);
  EXPECT_EQ(draw(load("() => (double[n,2] y) <int64 trips = {4}> { " + loop)), looped);
}

TEST_F(Random, MultinomialFollowsItsLogits) {
  const Model model = load(R"((float[1,4] p) => (int32[1,10000] y) {
    logits = Log(p)
    y = Multinomial<sample_size = 10000, seed = 1.0>(logits) })");
  float weights[] = {10, 0, 60, 30};
  Numbers shares(4);
  for (const double drawn : draw(model, {Tensor::borrow(ElementType::Float32, {1, 4}, weights)}))
    shares.at(static_cast<size_t>(drawn)) += 1.0 / 30000;
  EXPECT_EQ(shares[1], 0);
  for (int k = 0; k < 4; ++k) EXPECT_NEAR(shares[k], weights[k] / 100.0, 0.012);
}

TEST_F(Random, ADropoutThatIsOffNeedsNoGenerator) {
  const Model model = load(R"((float[4] x) => (float[4] y) <bool off = {0}> {
    kept = Dropout(x, "", off)
    y = Relu(kept) })");
  EXPECT_EQ(planModel(file.path(), {}, {}).kernels.size(), 1);
}

}  // namespace
}  // namespace smalti
