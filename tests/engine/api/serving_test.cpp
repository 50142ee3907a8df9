// What a server asks of the API: whether it may batch, and limits on what a stranger's inputs cost.

#include <gmock/gmock.h>

#include "small_models.h"

namespace smalti {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

/// `body` makes y from x, whose first dimension is n.
bool independent(const std::string& x, const std::string& body) {
  return modelOf("(float[" + x + "] x) => (float[] y) {" + body + "}").rowsAreIndependent();
}

std::string integers(const std::string& name, const std::string& values) {
  const auto count = std::count(values.begin(), values.end(), ',') + 1;
  return name + " = Constant <value = int64[" + std::to_string(count) + "] {" + values + "}> ()\n";
}

TEST(Rows, AreIndependentThroughViewsProductsAndNorms) {
  EXPECT_TRUE(independent("n,4", "y = Softmax(x)"));
  EXPECT_TRUE(independent("n,s,4", "t = Transpose <perm = [0,2,1]> (x)  y = MatMul(x, t)"));
  EXPECT_TRUE(independent("n,2,6,6", "y = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1]> (x)"));
  EXPECT_TRUE(independent(
      "n,1,6", "w = Constant <value = float[1,1,3] {1,2,3}> ()  y = Conv <pads = [1,1]> (x, w)"));
  EXPECT_TRUE(independent("n,9", integers("k", "3") + "y, i = TopK(x, k)"));
  EXPECT_TRUE(independent("n,9", "a = Constant <value_int = 1> ()  y = CumSum(x, a)"));
  // The rows as the outer part of a dimension, and as the inner.
  const std::string flattened = integers("f", "-1,4") + R"(
      r = Reshape(t, f)  m = Softmax(r)  d = Shape(t)  u = Reshape(m, d))";
  EXPECT_TRUE(independent("n,s,4", "t = Identity(x)" + flattened + " y = Identity(u)"));
  EXPECT_TRUE(independent("n,s,4", "t = Transpose <perm = [1,0,2]> (x)" + flattened +
                                       " y = Transpose <perm = [1,0,2]> (u)"));
}

TEST(Rows, AreIndependentInARecurrentLayerUnlessTheyAreItsTime) {
  const std::string weights = "w = Constant <value = float[1,1,1] {2}> ()\n";
  EXPECT_TRUE(independent("n,5,1", weights + "y = RNN <hidden_size = 1, layout = 1> (x, w, w)"));
  EXPECT_FALSE(independent("n,5,1", weights + "y = RNN <hidden_size = 1> (x, w, w)"));
}

TEST(Rows, AreNotIndependentIfOneReadsAnother) {
  EXPECT_FALSE(independent("n,4", "y = Softmax <axis = 0> (x)"));
  EXPECT_FALSE(
      independent("n,4", "q, scale, zero = DynamicQuantizeLinear(x)  y = Cast <to = 1> (q)"));
  EXPECT_FALSE(independent("n,4", "a = Constant <value_int = 0> ()  y = CumSum(x, a)"));
  EXPECT_FALSE(independent("n,4", "t = Transpose(x)  p = MatMul(x, t)  y = MatMul(p, x)"));
  EXPECT_FALSE(independent("n,4", "t = Transpose(x)  d = Shape(x)  y = Reshape(t, d)"));
  EXPECT_FALSE(independent("n,4", integers("a", "0") + integers("b", "1") +
                                      "first = Slice(x, a, b, a)  y = Sub(x, first)"));
  EXPECT_FALSE(independent("n", "i = Cast <to = 7> (x)  y = Gather(x, i)"));
  EXPECT_FALSE(independent("n", "k = Shape(x)  y, i = TopK(x, k)"));
}

TEST(Rows, AreNotIndependentIfTheirPlaceOrNumberMatters) {
  EXPECT_FALSE(independent("n,4", "r = RandomUniformLike(x)  y = Add(x, r)"));
  EXPECT_FALSE(independent("n,4", "s = Size(x)  f = Cast <to = 1> (s)  y = Div(x, f)"));
  EXPECT_FALSE(independent("n,4", "y = Trilu(x)"));
  // One row gives a scalar; and with s = 1, the softmax is over the rows.
  EXPECT_FALSE(independent("n,1", "y = Squeeze(x)"));
  EXPECT_FALSE(independent("n,s", "q = Squeeze(x)  y = Softmax(q)"));
  EXPECT_FALSE(independent("n,2,s",
                           "d = Shape(x)  f = Flatten <axis = 2> (x)  q = Squeeze(f)  p = "
                           "Softmax(q)  y = Reshape(p, d)"));
  EXPECT_TRUE(independent(
      "n,2,s", "d = Shape(x)  f = Flatten <axis = 2> (x)  p = Softmax(f)  y = Reshape(p, d)"));
  EXPECT_TRUE(independent("n,1", integers("a", "1") + "y = Squeeze(x, a)"));
}

TEST(Rows, MustBeTheFirstDimensionOfEveryPort) {
  EXPECT_FALSE(independent("2,4", "y = Neg(x)"));
  EXPECT_FALSE(independent("n,4", "y = Transpose(x)"));
  EXPECT_FALSE(independent("n,4", "y = NonZero(x)"));
  EXPECT_FALSE(modelOf("(float[n,4] x, float[4] b) => (float[n,4] y) { y = Add(x, b) }")
                   .rowsAreIndependent());
}

TEST(Limits, ARunThatNeedsTooMuchMemoryIsRefused) {
  const auto tooMuch = ThrowsMessage<Error>(HasSubstr("a run's limit is 100000"));
  const std::string square = "t = Transpose(x)  p = MatMul(x, t)";
  for (const std::string rest : {" y = Neg(p) }", " q = MatMul(p, p)  y = MatMul(q, x) }"}) {
    Session session(
        modelOf("(float[n,2] x) => (float[] y) {" + square + rest, {.mostRunBytes = 100000}));
    EXPECT_THAT([&] { session.run({Tensor(ElementType::Float32, {200, 2})}); }, tooMuch);
    EXPECT_EQ(session.run({Tensor(ElementType::Float32, {20, 2})})[0].shape()[0], 20);
  }

  Session session(modelOf("(int64[1] s) => (float y) { c = ConstantOfShape(s)  y = ReduceSum(c) }",
                          {.mostRunBytes = 100000}));
  Tensor size(ElementType::Int64, {1});
  size.set(0, 1e12);
  EXPECT_THAT([&] { session.run({size}); }, tooMuch);
}

TEST(Limits, WhatALoopGathersCounts) {
  const auto loop = [](const std::string& first, const std::string& type, const std::string& step) {
    return "(int64 n, float[8] x) => (" + type + " y) <bool t = {1}> { first = " + first +
           " y = Loop(n, t, first) <body = b (int64 i, bool c, " + type + " v) => (bool d, " +
           type + " w) { d = Identity(c) " + step + " }> }";
  };
  const std::string list = "seq(float[8])";
  const std::string scanOutput = R"(
      (int64 n, float[8] x) => (float[?,8] z) <bool t = {1}> {
        y, z = Loop(n, t, x) <body = b (int64 i, bool c, float[8] v) => (bool d, float[8] w, float[8] u) {
          d = Identity(c)  w = Sin(v)  u = Neg(w) }> })";
  for (const std::string& text :
       {scanOutput, loop("SequenceConstruct(x)", list, "s = Sin(x)  w = SequenceInsert(v, s)"),
        loop("SequenceConstruct(x)", list, "w = SequenceInsert(v, x)"),
        loop("Identity(x)", "float[?]", "w = Concat <axis = 0> (v, v)"),
        loop("Cast <to = 8> (x)", "string[8]", "w = StringConcat(v, v)")}) {
    Session session(modelOf(text, {.mostRunBytes = 1'000'000}));
    const auto run = [&](int64_t trips) {
      session.runValues({tensorOf<int64_t>({}, {trips}), Tensor(ElementType::Float32, {8})});
    };
    EXPECT_THAT(errorOf([&] { run(INT64_MAX); }), HasSubstr("a run's limit is 1000000")) << text;
    for (int again = 0; again < 200; ++again) run(10);  // Nothing of a run counts against the next
  }
}

TEST(Limits, ALoopThatKeepsLittleMayRunLong) {
  Session session(modelOf(R"(
      (int64 n, float[4096] x) => (float[4096] y) <bool t = {1}> {
        y = Loop(n, t, x) <body = b (int64 i, bool c, float[4096] v) => (bool d, float[4096] w) {
          d = Identity(c)  w = Add(v, x) }> })",
                          {.mostRunBytes = 100000}));
  const Tensor ones = tensorOf({4096}, Floats(4096, 1));
  EXPECT_EQ(session.run({tensorOf<int64_t>({}, {999}), ones})[0].at(7), 1000);
}

TEST(Limits, AKvCacheThatIsChangedInPlaceDoesNotCount) {
  Session session(modelOf(R"(
      (float[1,1,4] x, int64[1] start, float[1,9000,4] past) => (float[1,1,4] y, float[1,9000,4] present) {
        present = TensorScatter(past, x, start)  y = Neg(x) })",
                          {.state = {{"past", "present"}}, .mostRunBytes = 100000}, 24));
  const auto runAt = [&](int64_t start) {
    return session.run({tensorOf({1, 1, 4}, Floats(4, 1)), tensorOf<int64_t>({1}, {start})});
  };
  EXPECT_EQ(runAt(5)[0].at(0), -1);
  EXPECT_THAT(errorOf([&] { runAt(9000); }), HasSubstr("TensorScatter"));
}

TEST(Limits, CopiesOfOneStringOrTensorCount) {
  const auto refusal = [](const std::string& text, const std::vector<Value>& inputs) {
    return errorOf([&] { Session(modelOf(text, {.mostRunBytes = 1'000'000})).runValues(inputs); });
  };
  const auto strings = [](const Shape& shape, size_t length) {
    const Tensor tensor(ElementType::String, shape);
    std::ranges::fill(tensor.strings(), std::string(length, 'a'));
    return tensor;
  };
  const auto tooMuch = HasSubstr("a run's limit");
  EXPECT_THAT(refusal("(string[1] x, int64[1] n) => (string[?] y) { y = Tile(x, n) }",
                      {strings({1}, 10000), tensorOf<int64_t>({1}, {1000})}),
              tooMuch);
  EXPECT_THAT(refusal("(string[n,1] a, string[m] b) => (string[n,m] y) { y = StringConcat(a, b) }",
                      {strings({1000, 1}, 10), strings({1000}, 10)}),
              tooMuch);
  EXPECT_THAT(refusal("(float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x, x, x) }",
                      {Tensor(ElementType::Float32, {100000})}),
              tooMuch);
}

TEST(Limits, CompilingCanBeRefused) {
  setenv("SMALTI_CACHE_DIR", "/dev/null", 1);  // It is not asked about what is cached
  bool allowed = true;
  Session session(modelOf("(float[n] x) => (float[n] y) { y = Neg(x) }",
                          {.mayCompile = [&] { return allowed; }}));
  const auto runAt = [&](int64_t size) { session.run({Tensor(ElementType::Float32, {size})}); };
  runAt(20);
  allowed = false;
  runAt(30);  // The same bucket
  EXPECT_THAT([&] { runAt(300); }, ThrowsMessage<Error>(HasSubstr("compiling is refused")));
  allowed = true;
  runAt(300);
}

}  // namespace
}  // namespace smalti
