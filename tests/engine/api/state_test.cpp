#include <smalti/saved.h>

#include <numeric>

#include "small_models.h"

namespace smalti {
namespace {

constexpr const char* accumulator =
    "(float[?,2] sum, float[n,2] x) => (float[?,2] next, float[n,2] y)"
    "{ next = Add(sum, x) y = Neg(next) }";

constexpr const char* history = R"(
    (float[b,n] x, float[b,p] past_0) => (float[b,t] present_0, float[b] y) <int64[1] last = {1}> {
      present_0 = Concat<axis = 1>(past_0, x)
      y = ReduceSum<keepdims = 0>(present_0, last)
    })";

TEST(State, LeavesThePortsAndCarriesFromRunToRun) {
  const Model model = modelOf(accumulator, {.state = {{"sum", "next"}}});
  ASSERT_EQ(model.inputs().size(), 1);
  ASSERT_EQ(model.outputs().size(), 1);
  EXPECT_EQ(model.outputs()[0].name, "y");
  EXPECT_EQ(model.states()[0].name, "sum");

  Session session(model), other(model);
  const Tensor x = tensorOf({2, 2}, {1, 2, 3, 4});
  session.run({x});
  EXPECT_EQ(session.outputShapes({x}), (std::vector<Shape>{{2, 2}}));
  EXPECT_EQ(floatsOf(session.run({x})[0]), (Floats{-2, -4, -6, -8}));
  EXPECT_EQ(floatsOf(other.run({x})[0]), (Floats{-1, -2, -3, -4}));
  EXPECT_EQ(floatsOf(session.readState("sum")), (Floats{2, 4, 6, 8}));

  session.resetStates();
  EXPECT_EQ(floatsOf(session.run({tensorOf({1, 2}, {5, 6})})[0]), (Floats{-5, -6}));
  session.writeState("sum", tensorOf({1, 2}, {10, 20}));
  const Tensor y(ElementType::Float32, {1, 2}), one = tensorOf({1, 2}, {1, 1});
  for (int run = 0; run < 5; ++run) session.submit({one}, {y});
  session.finish();
  EXPECT_EQ(floatsOf(y), (Floats{-15, -25}));
}

TEST(State, ACacheStartsEmptyAndGrowsPastItsRoom) {
  Session session(modelOf(history, {.state = {{"past_*", "present_*"}}}));
  EXPECT_EQ(session.readState("past_0").shape(), (Shape{1, 0}));
  EXPECT_EQ(floatsOf(session.run({tensorOf({2, 3}, {0, 1, 2, 600, 601, 602})})[0]),
            (Floats{3, 1803}));
  EXPECT_EQ(floatsOf(session.run({tensorOf({2, 2}, {3, 4, 603, 604})})[0]), (Floats{10, 3010}));
  for (int position = 5; position < 600; ++position) {
    const auto at = static_cast<float>(position), sum = at * (at + 1) / 2;
    ASSERT_EQ(floatsOf(session.run({tensorOf({2, 1}, {at, at + 600})})[0]),
              (Floats{sum, sum + 600 * (at + 1)}));
  }
  Floats all(1200);
  std::iota(all.begin(), all.end(), 0);
  const Tensor cache = session.readState("past_0");
  EXPECT_EQ(cache.shape(), (Shape{2, 600}));
  EXPECT_EQ(floatsOf(cache), all);

  session.writeState("past_0", tensorOf({2, 2}, {1, 2, 3, 4}));
  EXPECT_EQ(floatsOf(session.run({tensorOf({2, 1}, {10, 20})})[0]), (Floats{13, 27}));
}

TEST(State, ACacheThatIsRewrittenIsNotAppendedTo) {
  Session session(modelOf(R"(
      (float[b,n] x, float[b,p] past) => (float[b,t] present, float[b,t] y) {
        present = Concat<axis = 1>(x, past)
        y = Identity(present)
      })",
                          {.state = {{"past", "present"}}}));
  session.run({tensorOf({2, 1}, {1, 2})});
  session.run({tensorOf({2, 1}, {3, 4})});
  EXPECT_EQ(floatsOf(session.run({tensorOf({2, 1}, {5, 6})})[0]), (Floats{5, 3, 1, 6, 4, 2}));
}

TEST(State, StartsAtTheWidthThatTheModelNeeds) {
  Session session(modelOf(R"(
      (float[n,2] x, float[p,width] past) => (float[t,width] present, float[t,width] y) {
        present = Concat<axis = 0>(past, x)
        y = Neg(present)
      })",
                          {.state = {{"past", "present"}}}));
  session.run({tensorOf({1, 2}, {1, 2})});
  EXPECT_EQ(floatsOf(session.run({tensorOf({1, 2}, {3, 4})})[0]), (Floats{-1, -2, -3, -4}));
}

TEST(State, IsKeptByAModelInSegments) {
  Session session(modelOf(R"(
      (float[p] past, float[n] x) => (float[t] present, float[t] y) <float zero = {0}> {
        positive = Greater(x, zero)
        kept = Compress<axis = 0>(x, positive)
        present = Concat<axis = 0>(past, kept)
        y = Neg(present)
      })",
                          {.state = {{"past", "present"}}}));
  session.run({tensorOf({3}, {1, -2, 3})});
  EXPECT_EQ(session.outputShapes({tensorOf({1}, {9})}), (std::vector<Shape>{{3}}));
  EXPECT_EQ(floatsOf(session.run({tensorOf({2}, {-4, 5})})[0]), (Floats{-1, -3, -5}));
}

TEST(State, StaysWhereAMergedDecoderLeavesItOut) {
  Session session(modelOf(R"(
      (float[b,s] source, bool[1] cached, float[b,p] past) => (float[b,p] present, float[b,p] y) {
        present, y = If(cached) <
          then_branch = step () => (float[0,1] none, float[b,p] kept) {
            none = Constant<value = float[0,1] {}>()
            kept = Identity(past)
          },
          else_branch = prompt () => (float[b,s] keys, float[b,s] made) {
            keys = Neg(source)
            made = Neg(source)
          }>
      })",
                          {.state = {{"past", "present"}}}));
  session.run({tensorOf({1, 2}, {1, 2}), tensorOf<bool>({1}, {false})});
  for (int step = 0; step < 3; ++step) {
    EXPECT_EQ(floatsOf(session.run({tensorOf({1, 1}, {0}), tensorOf<bool>({1}, {true})})[0]),
              (Floats{-1, -2}));
  }
}

TEST(State, ACacheIsNotGivenTheLengthOfWhatIsAppended) {
  constexpr const char* text =
      "(float[n] x, float[n] past) => (float[n] present) { present = Concat<axis = 0>(past, x) }";
  EXPECT_TRUE(errorOf([&] {
                modelOf(text, {.state = {{"past", "present"}}});
              }).ends_with("both call their length n; export the model with a name for each"));
}

TEST(State, ARefusedRunChangesNothing) {
  Session session(modelOf(history, {.state = {{"past_0", "present_0"}}}));
  session.run({tensorOf({2, 1}, {1, 2})});
  EXPECT_EQ(errorOf([&] { session.run({tensorOf({3, 1}, {1, 2, 3})}); }),
            "b is 3 in input \"x\", and 2 in state \"past_0\" until that is reset");
  EXPECT_EQ(errorOf([&] { session.run({}); }), "the model has 1 inputs, and 0 were given");
  EXPECT_EQ(errorOf([&] { session.readState("x"); }), "the model has no state \"x\"");
  EXPECT_EQ(errorOf([&] { session.writeState("past_0", tensorOf({1}, {1})); }),
            "state \"past_0\" is float32[b,p], and float32[1] is given");
  EXPECT_EQ(floatsOf(session.run({tensorOf({2, 1}, {3, 4})})[0]), (Floats{4, 6}));
}

class SpoiltStates : public testing::Test {
 protected:
  static std::vector<Tensor> at(int64_t index) { return {tensorOf<int64_t>({1}, {index})}; }
  static bool asksForReset(const std::function<void()>& work) {
    return errorOf(work).starts_with(
        "the states must be reset, since an earlier run failed: an index is out of range");
  }
  static bool isBad(const std::function<void()>& work) {
    return errorOf(work).starts_with("an index is out of range");
  }

  Session session_{modelOf(R"(
      (int64[1] i, float[1] a, float[1] b) => (float[1] y, float[1] a2, float[1] b2)
      <float[2] table = {1, 10}> { g = Gather(table, i)  a2 = Add(a, g)  b2 = Sub(b, g)  y = Sub(a2, b2) })",
                           {.state = {{"a", "a2"}, {"b", "b2"}}})};
  const std::vector<Tensor> good_ = at(0), bad_ = at(2), y_{Tensor(ElementType::Float32, {1})};
};

TEST_F(SpoiltStates, AreNotLeftByRun) {
  session_.run(good_);
  EXPECT_TRUE(isBad([&] { session_.run(bad_); }));
  EXPECT_EQ(floatsOf(session_.run(good_)[0]), Floats{4});
}

TEST_F(SpoiltStates, FailEveryLaterTicketAndNoEarlierOne) {
  for (int before = 0; before < 3; ++before) {  // So that the bad run meets each lane
    for (int run = 0; run < before; ++run) session_.submit(good_, y_);
    const std::vector<Tensor> second{tensorOf({1}, {0})}, third{tensorOf({1}, {0})};
    const Ticket earlier = session_.submit(good_, y_), bad = session_.submit(bad_, second),
                 later = session_.submit(good_, third);
    EXPECT_TRUE(asksForReset([&] { session_.wait(later); }));
    session_.wait(earlier);
    EXPECT_TRUE(isBad([&] { session_.wait(bad); }));
    EXPECT_TRUE(asksForReset([&] { session_.submit(good_, y_); }));
    session_.resetStates();
    EXPECT_EQ(floatsOf(session_.run(good_)[0]), Floats{2});
  }
}

TEST_F(SpoiltStates, AreRefusedEvenIfNobodyWaited) {
  session_.submit(bad_, y_);
  EXPECT_TRUE(asksForReset([&] { session_.run(good_); }));
  session_.resetStates();
  session_.enqueue(bad_, y_, nullptr);
  EXPECT_TRUE(asksForReset([&] { session_.enqueue(good_, y_, nullptr); }));
  EXPECT_TRUE(asksForReset([&] { session_.readState("a"); }));
  session_.resetStates();
  EXPECT_EQ(floatsOf(session_.run(good_)[0]), Floats{2});
  EXPECT_TRUE(isBad([&] { session_.finish(); }));
}

TEST_F(SpoiltStates, AreMendedByWritingThemAll) {
  session_.enqueue(bad_, y_, nullptr);
  session_.writeState("a", tensorOf({1}, {100}));
  EXPECT_TRUE(asksForReset([&] { session_.run(good_); }));
  session_.writeState("b", tensorOf({1}, {50}));
  EXPECT_EQ(floatsOf(session_.run(good_)[0]), Floats{52});
}

TEST(State, MayBeTheOnlyOutput) {
  Session session(modelOf("(float[1] x, float[1] sum) => (float[1] next) { next = Add(sum, x) }",
                          {.state = {{"sum", "next"}}}));
  session.run({tensorOf({1}, {3})}, {});
  EXPECT_EQ(floatsOf(session.readState("sum")), Floats{3});
}

TEST(State, BadBindingsAreNamed) {
  const auto refusal = [](const std::map<std::string, std::string>& state) {
    return errorOf([&] { modelOf(history, {.state = state}); });
  };
  EXPECT_TRUE(refusal({{"cache_*", "present_*"}})
                  .ends_with("no input \"cache_*\" with an output \"present_*\" to be a state"));
  EXPECT_TRUE(refusal({{"past_0", "y"}}).ends_with("and output \"y\" is float32[b]"));
  EXPECT_TRUE(
      refusal({{"past_0", "present_0"}, {"x", "present_0"}}).ends_with("bound twice as a state"));
}

}  // namespace
}  // namespace smalti
