#include <gmock/gmock.h>

#include <future>

#include "../api/small_models.h"
#include "../devices/hip/fake_runtime.h"

extern "C" {
int hipStreamCreateWithFlags(void** stream, unsigned flags);
int hipStreamDestroy(void* stream);
int hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, void* stream);
}

namespace smalti {
namespace {

using testing::HasSubstr;

constexpr unsigned nonBlocking = 1;
constexpr int anyDirection = 4;

class Enqueue : public testing::Test {
 protected:
  void SetUp() override {
    setenv("SMALTI_CACHE_DIR", "/dev/null", 1);
    internal::tests::fakeRuntime() = {};
    ASSERT_EQ(hipStreamCreateWithFlags(&stream_, nonBlocking), 0);
  }
  void TearDown() override { hipStreamDestroy(stream_); }

  static Model onGpu(const std::string& text,
                     const std::map<std::string, std::string>& state = {}) {
    return Model::load(ModelFile().write(text), {.device = "hip", .state = state});
  }

  void* stream_ = nullptr;
};

TEST_F(Enqueue, ReadsAShapeOnlyOnceTheStreamHasWrittenIt) {
  const Model model = onGpu("(float[1] x, int64[1] s) => (float[k] y) { y = Expand(x, s) }");
  Session session(model);
  const Tensor x = model.allocate(ElementType::Float32, {1});
  const Tensor source = model.allocate(ElementType::Int64, {1}, Location::Pinned);
  for (const Location location : {Location::Device, Location::Pinned}) {
    const Tensor size = model.allocate(ElementType::Int64, {1}, location);
    model.copy(tensorOf<int64_t>({1}, {2}), size);
    source.as<int64_t>()[0] = 5;
    ASSERT_EQ(hipMemcpyAsync(size.data(), source.data(), size.bytes(), anyDirection, stream_), 0);
    const Tensor y = model.allocate(ElementType::Float32, {5});
    EXPECT_EQ(errorOf([&] { session.enqueue({x, size}, {y}, stream_); }), "no error");
    session.finish();
  }
}

TEST_F(Enqueue, BadDataThatIsFoundLateSpoilsWhatFollowed) {
  const Model model = onGpu(R"(
      (int64[1] i, float[4] a) => (float[4] next) { g = Gather(a, i)  next = Add(a, g) })",
                            {{"a", "next"}});
  Session session(model);
  const std::vector<Tensor> index{model.allocate(ElementType::Int64, {1})};
  int runs = 0;
  internal::tests::fakeRuntime().body = [&](const internal::tests::LaunchedKernel& kernel) {
    if (++runs == 1) *reinterpret_cast<int32_t*>(kernel.words.back()) = 1;  // Its fault word
  };
  session.enqueue(index, {}, stream_);
  const Ticket later = session.submit(index, {});
  EXPECT_EQ(runs, 0) << "neither call waits";
  EXPECT_THAT(errorOf([&] { session.wait(later); }), HasSubstr("the states must be reset"));
  EXPECT_THAT(errorOf([&] { session.run(index); }), HasSubstr("the states must be reset"));
  EXPECT_THAT(errorOf([&] { session.finish(); }), testing::StartsWith("an index is out of range"));
  session.resetStates();
  EXPECT_EQ(errorOf([&] { session.run(index); }), "no error");
}

TEST_F(Enqueue, TakesTensorsFromADeviceThatWasOpenedWithoutAModel) {
  const Device device("hip");
  EXPECT_EQ(device.name(), "hip:0");
  const Tensor x = device.allocate(ElementType::Float32, {1});
  const Tensor y = device.allocate(ElementType::Float32, {1});
  device.copy(tensorOf({1}, Floats{3}), x);
  internal::tests::fakeRuntime().body = [](const internal::tests::LaunchedKernel& kernel) {
    *reinterpret_cast<float*>(kernel.words[1]) = -*reinterpret_cast<float*>(kernel.words[0]);
  };
  Session session(onGpu("(float[1] x) => (float[1] y) { y = Neg(x) }"));
  session.enqueue({x}, {y}, stream_);
  device.synchronize(stream_);
  const Tensor result(ElementType::Float32, {1});
  device.copy(y, result);
  EXPECT_EQ(result.at(0), -3);
  EXPECT_THAT(errorOf([&] { Device("hip:1").copy(y, result); }), HasSubstr("is on hip:0"));
  EXPECT_THAT(errorOf([] { Device("tpu"); }), HasSubstr("unknown device"));
}

TEST_F(Enqueue, ACallbackHearsOfEachRunThoughNobodyWaits) {
  Session session(onGpu("(int64[1] i, float[4] x) => (float[1] y) { y = Gather(x, i) }"));
  int runs = 0;
  internal::tests::fakeRuntime().body = [&](const internal::tests::LaunchedKernel& kernel) {
    *reinterpret_cast<float*>(kernel.words[2]) = static_cast<float>(++runs);
    if (runs == 3) *reinterpret_cast<int32_t*>(kernel.words.back()) = 1;  // Its fault word
  };
  const std::vector inputs{Tensor(ElementType::Int64, {1}), Tensor(ElementType::Float32, {4})};
  std::vector<Tensor> y;
  while (y.size() < 5) y.emplace_back(ElementType::Float32, Shape{1});
  std::promise<double> second;
  std::promise<std::string> third;
  session.submit(inputs, {y[0]});
  EXPECT_EQ(runs, 0) << "without a callback, nothing waits";
  session.submit(inputs, {y[1]}, {}, [&](const Error*) { second.set_value(y[1].at(0)); });
  session.submit(inputs, {y[2]}, {},
                 [&](const Error* it) { third.set_value(it ? it->what() : ""); });
  session.submit(inputs, {y[3]});
  EXPECT_EQ(second.get_future().get(), 2);
  EXPECT_THAT(third.get_future().get(), HasSubstr("out of range"));
  session.releaseMemory();
  session.submit(inputs, {y[4]});
  EXPECT_EQ(errorOf([&] { session.finish(); }), "no error");
  EXPECT_EQ((std::vector{y[0].at(0), y[3].at(0), y[4].at(0)}), (std::vector{1., 4., 5.}));
}

/// The stand-in computes nothing, so each test plays the kernels' parts.
class ControlFlow : public Enqueue {
 protected:
  size_t launched() const { return runtime_.kernels.size(); }
  size_t ended() const { return runtime_.finished.size(); }

  /// One kernel finds the condition, and one more computes either branch.
  static constexpr const char* branches = R"((float[4] x) => (float[4] y) <float zero = {0}> {
    total = ReduceSum<keepdims = 0>(x)
    positive = Greater(total, zero)
    y = If(positive) <then_branch = a () => (float[4] r) { r = Neg(x) },
                      else_branch = b () => (float[4] r) { r = Abs(x) }> })";
  /// Every kernel writes `condition` to the first byte of its output.
  void answer(bool condition) {
    runtime_.body = [condition](const internal::tests::LaunchedKernel& kernel) {
      *reinterpret_cast<bool*>(kernel.words[1]) = condition;
    };
  }

  internal::tests::FakeRuntime& runtime_ = internal::tests::fakeRuntime();
};

TEST_F(ControlFlow, SubmitWaitsForAConditionAndNotForTheBranch) {
  Session session(onGpu(branches));
  const Tensor x(ElementType::Float32, {4}), y(ElementType::Float32, {4});
  for (const bool condition : {true, false, true}) {
    answer(condition);
    const size_t before = launched();
    const Ticket ticket = session.submit({x}, {y});
    EXPECT_EQ(launched() - before, 2);
    EXPECT_EQ(ended() - before, 1);
    session.wait(ticket);
    EXPECT_EQ(ended(), launched());
    EXPECT_EQ(*static_cast<bool*>(y.data()), condition);
  }
}

TEST_F(ControlFlow, EnqueueTakesABranchOnTheCallersStream) {
  const Model model = onGpu(branches);
  Session session(model);
  const Tensor x = model.allocate(ElementType::Float32, {4});
  const Tensor y = model.allocate(ElementType::Float32, {4});
  answer(true);
  session.enqueue({x}, {y}, stream_);
  ASSERT_EQ(launched(), 2);
  EXPECT_EQ(ended(), 1);
  for (const auto& kernel : runtime_.kernels) EXPECT_EQ(kernel.stream, stream_);
  EXPECT_EQ(runtime_.kernels[1].words[1], reinterpret_cast<uint64_t>(y.data())) << "in place";
  session.finish();
  EXPECT_EQ(ended(), 2);
}

TEST_F(ControlFlow, ALoopOfKnownTripsIsQueuedWhole) {
  const Model model = onGpu(R"((int64[1] x) => (int64[1] y) <int64 trips = {20}> {
    y = Loop(trips, "", x) <body = g (int64 i, bool go, int64[1] u) => (bool go, int64[1] v) {
      v = Add(u, i) }> })");
  // Addition does not care which of its two operands comes first.
  runtime_.body = [](const internal::tests::LaunchedKernel& kernel) {
    const auto at = [&](int word) { return reinterpret_cast<int64_t*>(kernel.words[word]); };
    *at(2) = *at(0) + *at(1);
  };
  Session session(model);
  const Tensor x = model.allocate(ElementType::Int64, {1}, Location::Pinned);
  const Tensor y = model.allocate(ElementType::Int64, {1}, Location::Pinned);
  session.run({x}, {y});  // Compiling waits
  for (const bool enqueues : {false, true}) {
    x.as<int64_t>()[0] = enqueues ? 1000 : 2000;
    const size_t before = launched();
    enqueues ? session.enqueue({x}, {y}, stream_) : void(session.submit({x}, {y}));
    EXPECT_EQ(launched() - before, 20);
    EXPECT_EQ(ended(), before);
    session.finish();
    EXPECT_EQ(y.at(0), x.at(0) + 190) << "each trip has its own counter";
  }
}

TEST_F(ControlFlow, ATripCountIsReadOnceTheStreamHasWrittenIt) {
  const Model model = onGpu(R"((int64 trips, float[4] x) => (float[4] y) {
    y = Loop(trips, "", x) <body = g (int64 i, bool go, float[4] u) => (bool go, float[4] v) {
      v = Neg(u) }> })");
  Session session(model);
  const Tensor x = model.allocate(ElementType::Float32, {4});
  const Tensor source = model.allocate(ElementType::Int64, {}, Location::Pinned);
  source.as<int64_t>()[0] = 11;
  for (const Location location : {Location::Device, Location::Pinned}) {
    const Tensor trips = model.allocate(ElementType::Int64, {}, location);
    model.copy(tensorOf<int64_t>({}, {2}), trips);
    ASSERT_EQ(hipMemcpyAsync(trips.data(), source.data(), 8, anyDirection, stream_), 0);
    const size_t before = launched();
    session.enqueue({trips, x}, {x}, stream_);
    EXPECT_EQ(launched() - before, 11);
    EXPECT_EQ(ended(), before);
    session.finish();
  }
}

TEST_F(ControlFlow, NoDecisionIsTakenOnBadData) {
  Session session(onGpu(R"((float[4] x, int64[20] i) => (float[4] y) {
    e = Gather(x, i)
    total = ReduceSum(e)
    positive = Cast<to = 9>(total)
    y = If(positive) <then_branch = a () => (float[4] r) { r = Neg(x) },
                      else_branch = b () => (float[4] r) { r = Abs(x) }> })"));
  const std::vector inputs{Tensor(ElementType::Float32, {4}), Tensor(ElementType::Int64, {20})};
  const Tensor y(ElementType::Float32, {4});
  runtime_.body = [](const internal::tests::LaunchedKernel& kernel) {
    *reinterpret_cast<int32_t*>(kernel.words.back()) = 1;  // Its fault word
  };
  EXPECT_THAT(errorOf([&] { session.submit(inputs, {y}); }), HasSubstr("out of range in Gather"));
  EXPECT_EQ(launched(), 1);
  runtime_.body = {};
  EXPECT_EQ(errorOf([&] { session.wait(session.submit(inputs, {y})); }), "no error");
  EXPECT_EQ(errorOf([&] { session.finish(); }), "no error");
}

}  // namespace
}  // namespace smalti
