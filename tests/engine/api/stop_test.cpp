// Stopping a run. The runs that these tests stop would not end by themselves.

#include <gmock/gmock.h>

#include <thread>

#include "small_models.h"

namespace smalti {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using Clock = std::chrono::steady_clock;

std::string stopOf(const std::function<void()>& work) { return errorOf(work, ErrorKind::Stopped); }

class Stop : public testing::Test {
 protected:
  static std::vector<Tensor> trips(int64_t count) { return {tensorOf<int64_t>({}, {count})}; }
  void TearDown() override { EXPECT_EQ(floatsOf(session_.run(trips(20))[0]), Floats{-30}); }
  void SetUp() override { session_.run(trips(10)); }

  /// It counts all the trips so far.
  Session session_{modelOf(R"(
      (int64 n, float[1] count) => (float[1] y, float[1] next) <bool t = {1}, float one = {1}> {
        next = Loop(n, t, count) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
          d = Identity(c)  w = Add(v, one) }>
        y = Neg(next) })",
                           {.state = {{"count", "next"}}})};
  const std::vector<Tensor> endless_ = trips(INT64_MAX), y_{tensorOf({1}, {0})};
};

TEST_F(Stop, FromAnotherThread) {
  std::stop_source source;
  std::jthread other;
  const auto startOther = [&] {  // Once the run is under way
    if (!other.joinable()) other = std::jthread([&] { source.request_stop(); });
    return false;
  };
  EXPECT_EQ(stopOf([&] {
              session_.run(endless_, {.stopToken = source.get_token(), .shouldStop = startOther});
            }),
            "the run was cancelled");
}

TEST_F(Stop, AtADeadlineInEveryKindOfRun) {
  const auto soon = [] { return RunOptions{.deadline = Clock::now() + 10ms}; };
  const std::string late = "the run passed its deadline";
  EXPECT_EQ(stopOf([&] { session_.run(endless_, soon()); }), late);
  EXPECT_EQ(stopOf([&] { session_.run(endless_, y_, soon()); }), late);
  EXPECT_EQ(stopOf([&] { session_.runValues({endless_[0]}, soon()); }), late);
  EXPECT_EQ(stopOf([&] { session_.outputShapes(endless_, soon()); }), late);
  EXPECT_EQ(stopOf([&] { session_.wait(session_.submit(endless_, y_, soon())); }), late);
}

TEST_F(Stop, WhenTheCallbackSaysSoOnTheCallersThread) {
  std::vector<std::thread::id> calls;
  const auto third = [&] {
    calls.push_back(std::this_thread::get_id());
    return calls.size() == 3;
  };
  EXPECT_EQ(stopOf([&] { session_.run(endless_, {.shouldStop = third}); }),
            "the run was interrupted");
  EXPECT_EQ(calls, std::vector(3, std::this_thread::get_id()));
}

TEST_F(Stop, TheCallbackMayNotRunAModel) {
  Session other(modelOf("(float[1] x) => (float[1] y) { y = Neg(x) }"));
  const auto nest = [&] { return other.run(y_).empty(); };
  EXPECT_THAT(
      errorOf([&] { session_.run(endless_, {.shouldStop = nest}); }, ErrorKind::Unsupported),
      HasSubstr("inside a callback"));
}

TEST(StopAGraph, BeforeItStarts) {
  Session session(modelOf("(float[1] x) => (float[1] y) { y = Neg(x) }"));
  const std::vector<Tensor> x{tensorOf({1}, {1})}, y{tensorOf({1}, {7})};
  const std::stop_source source;
  source.request_stop();
  EXPECT_EQ(stopOf([&] { session.enqueue(x, y, nullptr, {.stopToken = source.get_token()}); }),
            "the run was cancelled");
  EXPECT_EQ(stopOf([&] { session.run(x, y, {.deadline = Clock::now()}); }),
            "the run passed its deadline");
  EXPECT_EQ(floatsOf(y[0]), Floats{7});
  session.run(x, y, {.deadline = Clock::now() + 1h});
  EXPECT_EQ(floatsOf(y[0]), Floats{-1});
}

TEST(StopAGraph, BetweenKernelsAndForgetsTheirBadData) {
  // These 200 products are 430 GFLOP, which no two cores do before the first callback.
  std::string text =
      "(float[n,n] x, int64[n] i, float[1] sum) => (float[n,n] y, float[1] next)"
      "<float one = {1}> { next = Add(sum, one)  p0 = Gather(x, i)";
  for (int k = 0; k < 200; ++k)
    text += " p" + std::to_string(k + 1) + " = MatMul(p" + std::to_string(k) + ", x)";
  Session session(modelOf(text + " y = Identity(p200) }", {.state = {{"sum", "next"}}}));
  const auto inputs = [](int64_t n, int64_t index) {
    return std::vector{Tensor(ElementType::Float32, {n, n}), tensorOf({n}, std::vector(n, index))};
  };
  const std::vector<Tensor> large = inputs(1024, 5000),
                            y{Tensor(ElementType::Float32, {1024, 1024})};
  session.outputShapes(large);
  const RunOptions options{.shouldStop = [] { return true; }};
  EXPECT_EQ(stopOf([&] { session.run(large, options); }), "the run was interrupted");
  EXPECT_EQ(stopOf([&] { session.wait(session.submit(large, y, options)); }),
            "the run was interrupted");
  session.finish();
  session.run(inputs(2, 0));
  EXPECT_EQ(floatsOf(session.readState("sum")), Floats{1});
}

}  // namespace
}  // namespace smalti
