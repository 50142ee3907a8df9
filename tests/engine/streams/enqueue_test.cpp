#include <gmock/gmock.h>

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

}  // namespace
}  // namespace smalti
