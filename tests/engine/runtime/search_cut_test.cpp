// The arithmetic of a budget for the error, without a model.

#include "engine/tools/search_cut.h"

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "engine/tools/error_tally.h"

namespace smalti::internal::engine {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::Field;

Tensor tensorOf(const std::vector<double>& elements) {
  Tensor tensor(ElementType::Float32, {std::ssize(elements)});
  for (size_t i = 0; i < elements.size(); ++i) tensor.set(i, elements[i]);
  return tensor;
}

double inQuadrature(std::span<const double> errors) {
  double sum = 0;
  for (const double error : errors) sum += error * error;
  return std::sqrt(sum);
}

TEST(ErrorTally, PoolsSamplesAndAddsAPredictionInterval) {
  ErrorTally tally;
  for (const double difference : {1, 2, 3, 4})
    tally.add(tensorOf({6 + difference, 8}), tensorOf({6, 8}));
  EXPECT_DOUBLE_EQ(tally.relativeError(), std::sqrt(30.0 / 400));
  EXPECT_DOUBLE_EQ(tally.medianError(), 0.2);
  EXPECT_DOUBLE_EQ(tally.shareOf(2), 9.0 / 400);
  // The squared errors have a mean of 0.075 and a variance of 0.0043, and t is 3.182.
  EXPECT_NEAR(tally.bound(), std::sqrt(0.075 + 3.182 * std::sqrt(0.0043 * 1.25)), 1e-3);
}

TEST(ErrorTally, LeavesAMarginWhenSamplesAgree) {
  ErrorTally tally;
  for (int sample = 0; sample < 4; ++sample) tally.add(tensorOf({5}), tensorOf({4}));
  EXPECT_DOUBLE_EQ(tally.bound(), 0.25 * 1.05);
}

TEST(ErrorTally, AnOutputNearZeroDoesNotDecideTheMargin) {
  ErrorTally tally;
  for (const double value : {1.0, 1.0, 1.0, 1.0, 1.0, 0.0})
    tally.add(tensorOf({value + 0x1p-10}), tensorOf({value}));
  EXPECT_LT(tally.bound(), 2 * tally.relativeError());
}

TEST(ErrorTally, ANewNanOrShapeIsInfinitelyWrong) {
  const auto boundOf = [](const Tensor& actual, const Tensor& expected) {
    ErrorTally tally;
    for (int sample = 0; sample < 4; ++sample) tally.add(actual, expected);
    return tally.bound();
  };
  EXPECT_EQ(boundOf(tensorOf({1, NAN, INFINITY}), tensorOf({1, NAN, INFINITY})), 0);
  EXPECT_EQ(boundOf(tensorOf({1, NAN}), tensorOf({1, 2})), INFINITY);
  EXPECT_EQ(boundOf(tensorOf({1, 2}), tensorOf({1, INFINITY})), INFINITY);
  EXPECT_EQ(boundOf(tensorOf({1}), tensorOf({1, 2})), INFINITY);
  EXPECT_EQ(boundOf(tensorOf({1}), tensorOf({0})), INFINITY);
}

TEST(ErrorTally, Float64OfAnyMagnitude) {
  for (const double scale : {1e-200, 1e200}) {
    Tensor actual(ElementType::Float64, {}), expected(ElementType::Float64, {});
    actual.set(0, 5 * scale);
    expected.set(0, 4 * scale);
    ErrorTally tally;
    for (int sample = 0; sample < 4; ++sample) tally.add(actual, expected);
    EXPECT_NEAR(tally.bound(), 0.25 * 1.05, 1e-12);
    EXPECT_DOUBLE_EQ(tally.lowestCosine(), 1);
  }
}

TEST(ErrorTally, TheBoundCoversMostFreshSamples) {
  std::mt19937 random(1);
  std::normal_distribution errors(0.1, 0.01);
  int covered = 0;
  for (int round = 0; round < 1000; ++round) {
    ErrorTally tally;
    for (int sample = 0; sample < 8; ++sample)
      tally.add(tensorOf({1 + errors(random)}), tensorOf({1}));
    covered += errors(random) <= tally.bound() ? 1 : 0;
  }
  EXPECT_THAT(covered, testing::AllOf(testing::Gt(950), testing::Lt(990)));
}

TEST(BoundAmong, AFinerMixInheritsTheMarginOfACoarserOne) {
  const std::vector<MixErrors> mixes{{0.04, 0.12}, {0.02, 0.03}, {0.01, 0.05}, {0.5, INFINITY}};
  EXPECT_EQ(largestJump(mixes), 0);
  EXPECT_DOUBLE_EQ(boundAmong(mixes[0], mixes), 0.12);
  EXPECT_DOUBLE_EQ(boundAmong(mixes[1], mixes), 0.06);
  EXPECT_DOUBLE_EQ(boundAmong(mixes[2], mixes), 0.05);
}

TEST(BoundAmong, NoMixEscapesAJump) {
  const std::vector<MixErrors> mixes{{0.034, 0.04}, {0.033, 0.09}, {0.001, 0.002}};
  EXPECT_EQ(largestJump(mixes), 0.09);
  for (const MixErrors& mix : mixes) EXPECT_EQ(boundAmong(mix, mixes), 0.09);
}

TEST(Sensitivities, AFewRunsFindTheWorstOfManyNodes) {
  std::vector<double> truth(1000, 1e-4);
  truth[137] = 0.3;
  truth[861] = 0.1;
  int runs = 0;
  const std::vector<double> found = findSensitivities(truth.size(), [&](size_t first, size_t last) {
    ++runs;
    return inQuadrature(std::span(truth).subspan(first, last - first));
  });
  EXPECT_LE(runs, mostSensitivityRuns);
  EXPECT_THAT(found, testing::Pointwise(DoubleNear(1e-9), truth));
}

TEST(SearchCut, RanksByErrorForTheTimeSaved) {
  std::vector<Roundable> nodes{
      {"over", 0.06, 400}, {"idle", 0, 0}, {"c", 0.02, 1}, {"b", 0.03, 4}, {"a", 0.01, 4}};
  rankNodes(nodes, 0.05);
  const auto is = [](const char* name) { return Field(&Roundable::node, name); };
  EXPECT_THAT(nodes, ElementsAre(is("a"), is("b"), is("c"), is("idle"), is("over")));
}

/// 200 nodes that each save the same time.
class ManyNodes : public testing::Test {
 protected:
  size_t cut(double budget, const std::function<double(size_t)>& errorOf) {
    const std::vector nodes(200, Roundable{"", 0.01, 1});
    return searchCut(nodes, budget, 0, errorOf(nodes.size()), [&](size_t count) {
      measured_.push_back(count);
      return errorOf(count);
    });
  }

  std::vector<size_t> measured_;
};

TEST_F(ManyNodes, ErrorsThatAddUpTakeTwoCuts) {
  EXPECT_EQ(cut(0.0905, [](size_t count) { return 0.01 * std::sqrt(count); }), 81);
  EXPECT_THAT(measured_, ElementsAre(81, 82));
}

TEST_F(ManyNodes, AJumpThatTheSensitivitiesMissedIsApproachedFromBelow) {
  for (const double jump : {1.0, static_cast<double>(INFINITY)}) {
    measured_.clear();
    const size_t count = cut(0.1, [&](size_t nodes) { return nodes > 120 ? jump : 0.001; });
    EXPECT_THAT(count, testing::AllOf(testing::Gt(100), testing::Le(120)));
    EXPECT_LE(measured_.size(), mostCuts);
  }
}

TEST_F(ManyNodes, ItGivesUpOnlyAfterTryingOneNode) {
  EXPECT_EQ(cut(0.1, [](size_t) { return 0.101; }), 0);
  EXPECT_EQ(measured_.back(), 1);
  EXPECT_LE(measured_.size(), mostCuts);
}

}  // namespace
}  // namespace smalti::internal::engine
