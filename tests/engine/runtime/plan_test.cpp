#include "engine/runtime/plan/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

/// Step i writes buffer i, of `bytes[i]` or else 256, and reads `reads[i]`.
Plan planOf(const std::vector<std::vector<int>>& reads, const std::vector<int64_t>& bytes = {}) {
  Plan plan;
  for (int i = 0; i < std::ssize(reads); ++i) {
    plan.buffers.push_back({i, bytes.empty() ? 256 : bytes[i]});
    plan.steps.push_back({i, reads[i], {i}});
  }
  return plan;
}

Plan randomPlan(std::mt19937& random) {
  std::vector<std::vector<int>> reads;
  std::vector<int64_t> bytes;
  for (int step = 0; step < 40; ++step) {
    reads.emplace_back();
    for (int operand = 1 + random() % 2; step > 0 && operand > 0; --operand) {
      reads.back().push_back(step - 1 - random() % std::min(step, 6));
    }
    bytes.push_back(int64_t{1000} << random() % 6);
  }
  return planOf(reads, bytes);
}

/// Runs the streams in a random interleaving, with a step's start and end as separate moments, and
/// says whether every step found its operands unharmed at both. It shares no code with `verify`.
bool survivesInterleaving(const Plan& plan, std::mt19937& random) {
  enum State { Waiting, Running, Ended };
  std::vector<State> states(plan.steps.size(), Waiting);
  std::vector<int> owners(plan.arenaBytes / 256, -1);
  const auto cellsOf = [&](int buffer) {
    return std::span(owners).subspan(plan.buffers[buffer].offset / 256,
                                     (plan.buffers[buffer].bytes + 255) / 256);
  };
  const auto intact = [&](int buffer) {
    return std::ranges::count(cellsOf(buffer), buffer) == cellsOf(buffer).size();
  };
  while (std::ranges::count(states, Ended) < std::ssize(states)) {
    const int stream = random() % plan.streams;
    size_t next = 0;
    while (next < states.size() && (plan.steps[next].stream != stream || states[next] == Ended))
      ++next;
    if (next == states.size()) continue;
    const Step& step = plan.steps[next];
    if (!std::ranges::all_of(step.after, [&](int other) { return states[other] == Ended; }))
      continue;
    for (const int buffer : step.reads) {
      if (states[buffer] != Ended || !intact(buffer)) return false;
    }
    if (states[next] == Waiting) std::ranges::fill(cellsOf(step.writes[0]), step.writes[0]);
    if (!intact(step.writes[0])) return false;
    states[next] = states[next] == Waiting ? Running : Ended;
  }
  return true;
}

std::vector<StepLoad> loads(const Plan& plan, bool leavesRoom) {
  return std::vector<StepLoad>(plan.steps.size(), {5, leavesRoom});
}

TEST(Arena, AChainTakesTwoBuffers) {
  Plan plan = planOf({{}, {0}, {1}, {2}, {3}});
  placeBuffers(plan);
  EXPECT_EQ(plan.arenaBytes, 512);
  EXPECT_EQ(plan.peakLiveBytes, 512);
}

TEST(Arena, BytesAreReusedOnlyAfterAWait) {
  Plan plan = planOf({{}, {0}, {0}, {1}});
  plan.streams = 2;
  plan.steps[2].stream = 1;
  plan.steps[2].after = {0};
  placeBuffers(plan);
  EXPECT_EQ(plan.arenaBytes, 1024) << "step 2 may still be running during step 3";

  plan.steps[3].after = {2};
  placeBuffers(plan);
  EXPECT_EQ(plan.arenaBytes, 768);
  EXPECT_NO_THROW(verify(plan));
  plan.steps[3].after = {};
  EXPECT_THROW(verify(plan), ops::Error);
}

TEST(Plan, TheVerifierFindsAMissingWait) {
  Plan plan = planOf({{}, {0}});
  placeBuffers(plan);
  plan.streams = 2;
  plan.steps[1].stream = 1;
  EXPECT_THROW(verify(plan), ops::Error);
  plan.steps[1].after = {0};
  EXPECT_NO_THROW(verify(plan));
  EXPECT_NE(toString(plan).find("1: stream 1 after 0"), std::string::npos);
}

TEST(Plan, AReaderFollowsEveryWriterOfAConcatenation) {
  Plan plan{.buffers = {{0, 256}, {1, 256}}, .steps = {{0, {}, {0}}, {1, {}, {0}}, {2, {0}, {1}}}};
  EXPECT_EQ(dependenciesOf(plan), (std::vector<std::vector<int>>{{}, {}, {0, 1}}));
}

TEST(Streams, OnlySmallIndependentStepsOverlap) {
  const Plan branches = planOf({{}, {0}, {1}, {0}, {3}, {2, 4}});
  for (const bool leavesRoom : {true, false}) {
    Plan plan = branches;
    assignStreams(plan, loads(plan, leavesRoom), 4);
    EXPECT_EQ(plan.streams, leavesRoom ? 2 : 1);
  }
  Plan chain = planOf({{}, {0}, {1}, {2, 0}});
  assignStreams(chain, loads(chain, true), 4);
  EXPECT_EQ(chain.streams, 1);
}

TEST(Plan, RandomPlansAreTightAndSurviveAnyInterleaving) {
  std::mt19937 random(1);
  int harmedWithoutTheRule = 0;
  for (int trial = 0; trial < 200; ++trial) {
    Plan plan = randomPlan(random);
    placeBuffers(plan);
    EXPECT_LE(plan.arenaBytes, plan.peakLiveBytes * 1.2);
    assignStreams(plan, loads(plan, true), 3);
    ASSERT_GT(plan.streams, 1);
    harmedWithoutTheRule += survivesInterleaving(plan, random) ? 0 : 1;
    placeBuffers(plan);
    verify(plan);
    for (int run = 0; run < 5; ++run)
      ASSERT_TRUE(survivesInterleaving(plan, random)) << toString(plan);
  }
  EXPECT_GT(harmedWithoutTheRule, 100) << "offsets made for one stream should fail on three";
}

}  // namespace
}  // namespace smalti::internal::engine
