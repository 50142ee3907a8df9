#include <gmock/gmock.h>
#include <smalti/tools.h>

#include <atomic>
#include <cstdlib>
#include <numeric>
#include <thread>

#include "small_models.h"

namespace smalti {
namespace {

constexpr const char* gram =
    "(float[n,2] x) => (float[n,n] y) { t = Transpose(x) y = MatMul(x, t) }";

TEST(Api, DescribesItsPorts) {
  const Model model = modelOf(gram, {.shapes = {{"x", {{1, 8}, 2}}}});
  ASSERT_EQ(model.inputs().size(), 1);
  const Port& input = model.inputs()[0];
  EXPECT_EQ(input.name, "x");
  EXPECT_EQ(input.type, ElementType::Float32);
  EXPECT_EQ(input.shape[0].name, "n");
  EXPECT_EQ(input.shape[0].sizes.high, 8);
  EXPECT_EQ(input.shape[1].sizes.low, 2);
  EXPECT_EQ(model.device(), "cpu");
}

TEST(Api, TellsAnUnknownRankFromAScalar) {
  const std::string text = "(float[] x, float s) => (float[] y) { y = Add(x, s) }";
  const Model model = modelOf(text);
  EXPECT_FALSE(model.inputs()[0].ranked);
  EXPECT_TRUE(model.inputs()[1].ranked);
  EXPECT_FALSE(model.outputs()[0].ranked);

  const Model limited = modelOf(text, {.shapes = {{"x", {3}}}});
  EXPECT_TRUE(limited.inputs()[0].ranked);
  EXPECT_TRUE(limited.outputs()[0].ranked);
  EXPECT_EQ(limited.outputs()[0].shape.at(0).sizes, Range(3));
}

TEST(Api, ListsTheCpuFirst) {
  const DeviceInfo first = listDevices().at(0);
  EXPECT_EQ(first.name, "cpu");
  EXPECT_TRUE(first.isCpu);
  EXPECT_EQ(first.obstacle, "");
}

TEST(Api, WritesNoFileThatItCouldNotRead) {
  const std::string path = testing::TempDir() + "smalti-tensor.pb";
  EXPECT_THAT(errorOf([&] { tensorOf<float>({1}, {1}).write(path); }, ErrorKind::Unsupported),
              testing::EndsWith("a tensor is written as .npy, and not as .pb"));
  EXPECT_FALSE(std::filesystem::exists(path));
}

TEST(Api, RangesCompileAtLoadAndRefuseOtherSizes) {
  int compiled = 0;
  Session session(modelOf(gram, {.shapes = {{"x", {{1, 40}, 2}}},
                                 .onProgress = [&](const std::string&, int, int) { ++compiled; }}));
  EXPECT_GT(std::exchange(compiled, 0), 0);
  for (int64_t rows = 1; rows <= 40; ++rows) {
    EXPECT_EQ(floatsOf(session.run({tensorOf({rows, 2}, Floats(2 * rows, 3))})[0]),
              Floats(rows * rows, 18));
  }
  EXPECT_EQ(compiled, 0);
  EXPECT_EQ(errorOf([&] { session.run({Tensor(ElementType::Float32, {41, 2})}); }),
            "input \"x\" has shape [41,2], but the model takes [n,2] with n at most 40");
}

TEST(Api, ResultsReuseMemoryOnlyOnceItIsDropped) {
  Session session(modelOf(gram));
  const Tensor kept = session.run({tensorOf({1, 2}, Floats{1, 2})})[0];
  const void* dropped = session.run({tensorOf({1, 2}, Floats{3, 4})})[0].data();
  EXPECT_EQ(session.run({tensorOf({1, 2}, Floats{5, 6})})[0].data(), dropped);
  EXPECT_EQ(kept.at(0), 5);
}

TEST(Api, AnOutputMayBeAnInput) {
  Session session(
      modelOf("(float[2,2] x) => (float[2,2] y) { t = Transpose(x) y = MatMul(t, x) }"));
  const std::vector state{tensorOf({2, 2}, Floats{1, 2, 0, 1})};
  session.run(state, state);
  session.run(state, state);
  EXPECT_EQ(floatsOf(state[0]), (Floats{5, 12, 12, 29}));
}

TEST(Api, RunningOutOfMemoryLeavesTheSessionUsable) {
  Session session(modelOf(R"((float[1] x, int64[1] n) => (float[k] y) { y = Expand(x, n) })"));
  const auto run = [&](int64_t count) {
    return session.run({tensorOf<float>({1}, {7}), tensorOf<int64_t>({1}, {count})});
  };
  // The first fails to be allocated, and the second is refused before that.
  using testing::HasSubstr;
  EXPECT_THAT(errorOf([&] { run(int64_t{1} << 41); }, ErrorKind::Internal), HasSubstr("memory"));
  EXPECT_THAT([&] { run(int64_t{1} << 43); }, testing::ThrowsMessage<Error>(HasSubstr("memory")));
  EXPECT_EQ(floatsOf(run(2)[0]), (Floats{7, 7}));
}

TEST(Api, BorrowedMemoryNeedOnlyBeAlignedToItsElements) {
  Session session(modelOf("(float[64] x) => (float[64] y) { y = Neg(x) }"));
  Floats memory(131);
  std::iota(memory.begin(), memory.end(), 0);
  session.run({Tensor::borrow(ElementType::Float32, {64}, &memory[1])},
              {Tensor::borrow(ElementType::Float32, {64}, &memory[66])});
  EXPECT_EQ((Floats{memory[65], memory[66], memory[129], memory[130]}), (Floats{65, -1, -64, 130}));
}

TEST(Api, SpecialisesForEmptyInputsShapeValuesAndUnknownRanks) {
  Session sums(
      modelOf("(float[n,2] x) => (float[1,2] y) <int64[1] a = {0}> { y = ReduceSum(x, a) }"));
  EXPECT_EQ(floatsOf(sums.run({Tensor(ElementType::Float32, {0, 2})})[0]), (Floats{0, 0}));
  EXPECT_EQ(floatsOf(sums.run({tensorOf({2, 2}, Floats{1, 2, 3, 4})})[0]), (Floats{4, 6}));

  Session reshapes(modelOf("(float[24] x, int64[2] s) => (float[a,b] y) { y = Reshape(x, s) }"));
  for (const int64_t rows : {1, 2, 3, 4, 6, 8, 2}) {
    const std::vector inputs{Tensor(ElementType::Float32, {24}),
                             tensorOf<int64_t>({2}, {rows, -1})};
    EXPECT_EQ(reshapes.run(inputs)[0].shape(), (Shape{rows, 24 / rows}));
  }

  Session adds(modelOf("(float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }"));
  EXPECT_EQ(floatsOf(adds.run({tensorOf({2}, Floats{1, 2}), tensorOf({1}, Floats{10})})[0]),
            (Floats{11, 12}));

  Session unranked(modelOf("(float[] x) => (float[] y) { y = Neg(x) }"));
  EXPECT_EQ(floatsOf(unranked.run({tensorOf({1, 2}, Floats{1, 2})})[0]), (Floats{-1, -2}));
}

TEST(Api, ThreadsShareAModel) {
  const Model model = modelOf(gram);
  std::vector<std::jthread> threads;
  for (int thread = 1; thread <= 4; ++thread) {
    threads.emplace_back([&model, thread] {
      Session session(model);
      for (int64_t rows = thread; rows < 400; rows += 13) {
        const Tensor product = session.run({tensorOf({rows, 2}, Floats(2 * rows, thread))})[0];
        EXPECT_EQ(floatsOf(product), Floats(rows * rows, 2 * thread * thread));
      }
    });
  }
}

TEST(Api, RefusesWrongTensors) {
  Session session(modelOf(gram));
  const Tensor input(ElementType::Float32, {3, 2});
  EXPECT_EQ(errorOf([&] { session.run({}); }), "the model has 1 inputs, and 0 were given");
  EXPECT_EQ(errorOf([&] { session.run({input.convert(ElementType::Int8)}); }),
            "input \"x\" is int8, and the model's is float32");
  EXPECT_EQ(errorOf([&] { session.run({input}, {input}); }),
            "output \"y\" has shape [3,2], and these inputs give [3,3]");
  EXPECT_EQ(errorOf([&] {
              session.run({Tensor::borrow(input.type(), {3, 2}, input.data(), Location::Device)});
            }),
            "a tensor is in a GPU's memory, and the model runs on the CPU");
  EXPECT_EQ(errorOf([&] { input.as<double>(); }), "the tensor holds float32, not float64");
  EXPECT_EQ(errorOf([&] { input.at(6); }), "a tensor of 6 elements has no element 6");
  EXPECT_EQ(errorOf([] { Tensor::borrow(ElementType::Int8, {1}, nullptr); }),
            "int8 elements cannot lie at address 0x0");
  EXPECT_EQ(errorOf([] { Tensor(ElementType::Int8, {-1}); }),
            "tensor int8[-1] has a negative dimension");
}

TEST(Scan, KeepsItsRunningTotalInFloat32AlongAnyAxis) {
  // In float16, 2,048 plus one is 2,048.
  constexpr int64_t length = 4096;
  Session session(modelOf(
      "(float16[4096,n] x) => (float16[4096,n] y) <int64 axis = {0}> { y = CumSum(x, axis) }"));
  for (const int64_t width : {1, 40, 300}) {
    const Tensor ones = tensorOf({length, width}, Floats(length * width, 1));
    const Tensor sums = session.run({ones.convert(ElementType::Float16)})[0];
    EXPECT_EQ(sums.at(sums.elements() - 1), length) << width;
  }
}

}  // namespace
}  // namespace smalti
